"""Combine several rewards into one weighted sum, with each one's result checked."""

import inspect
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch

from afterword.data.kinds import advice
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.rewards.builtin import answer_reward, regex_reward
from afterword.rewards.calls import calling, checked
from afterword.rewards.code.reward import code_reward
from afterword.rewards.functions import function_reward
from afterword.rewards.judge import judge_reward
from afterword.rewards.reward import Failed, LocalFunction, Reward, RewardBatch, RewardError
from afterword.rewards.shared import SharedByRewards
from afterword.rewards.workers import Workers
from afterword.settings.judge import rubric_file
from afterword.settings.reward import RewardSettings
from afterword.user_code import time_limit
from afterword.user_code.containment import contained

Parts = dict[str, list[float | Failed | None]]  # each reward's scores, by its name


class Score(NamedTuple):
    """One completion's total reward, and each reward's part in it."""

    total: float | None  # None if every reward abstained, or if any failed
    parts: dict[str, float | None]
    failures: dict[str, str]  # the reason, for each reward that failed
    logged: dict[str, float]  # numbers that rewards reported beside their scores
    notes: dict[str, Any]  # what rewards logged that is not a number


class Scorer:
    """A weighted sum of rewards, each run under a time limit."""

    def __init__(
        self,
        rewards: Sequence[Reward],
        weights: Sequence[float],
        seconds: float,
        workers: Workers | None = None,
    ) -> None:
        names = [reward.name for reward in rewards]
        self.rewards = [
            replace(reward, name=f"{name}_{index + 1}" if names.count(name) > 1 else name)
            for index, (name, reward) in enumerate(zip(names, rewards, strict=True))
        ]
        self.weights, self.seconds, self.workers = weights, seconds, workers
        self._keys = {x.name: workers.load(x) for x in self.rewards if workers and not x.is_local}

    @property
    def waiting_rewards(self) -> list[Reward]:
        """The rewards whose time may be spent outside this process."""
        return [x for x in self.rewards if x.may_wait or x.name in self._keys]

    @property
    def models(self) -> list[torch.nn.Module]:
        """The reward models that it holds."""
        held = (getattr(reward.score, "model", None) for reward in self.rewards)
        return [model for model in held if isinstance(model, torch.nn.Module)]

    def score(self, batch: RewardBatch, ready: Parts | None = None) -> list[Score]:
        """Score each completion of a batch with every reward, but for those that are `ready`."""
        parts = dict(ready or {})
        parts |= self._parts([x for x in self.rewards if x.name not in parts], batch)
        parts = {reward.name: parts[reward.name] for reward in self.rewards}
        return [self._combined(parts, batch, index) for index in range(len(batch.completions))]

    def score_ahead(self, batch: RewardBatch) -> Parts:
        """Run the waiting rewards alone. Several threads may do so at once."""
        try:
            return self._parts(self.waiting_rewards, batch)
        except UsageError as error:
            if self.workers or isinstance(error, RewardError) or not error.__cause__:
                raise
            raise UsageError(
                f"{error} With max_lag it runs in several threads; if it cannot, as when it sets "
                "alarms, give --reward-workers."
            ) from error.__cause__

    def _parts(self, rewards: Sequence[Reward], batch: RewardBatch) -> Parts:
        """Without workers, async rewards run alongside each other and the plain ones after them."""
        _check_sees(rewards, next((x.where for x in batch.completions if x.has_pictures), ""))
        parts = {}
        with contained():  # async rewards also run between the calls
            started = [(time.monotonic(), self._start(reward, batch)) for reward in rewards]
            for reward, (began, result) in zip(rewards, started, strict=True):
                if isinstance(result, Future):
                    with self._timed(reward), calling(reward.name):
                        result = time_limit.wait(result, began + self.seconds - time.monotonic())
                    result = checked(reward.name, result, batch)
                parts[reward.name] = result
        return parts

    def _start(self, reward: Reward, batch: RewardBatch) -> Any:
        """Call a reward; return its checked scores, or the Future of an async one's result."""
        with self._timed(reward):
            if self.workers and not reward.is_local:
                return self.workers.score(self._keys[reward.name], reward, batch, self.seconds)
            with calling(reward.name):
                result = time_limit.call(partial(reward.score, batch), self.seconds)
        if inspect.isawaitable(result):
            return time_limit.start(result)
        return checked(reward.name, result, batch)

    @contextmanager
    def _timed(self, reward: Reward) -> Iterator[None]:
        try:
            yield
        except time_limit.OutOfTime:
            cure = "Make it faster, or raise reward_timeout."
            if not self.workers and not reward.is_local:
                cure += " With --reward-workers it runs in parallel, and all of it can be killed."
            raise UsageError(
                f"The reward {reward.name} timed out: it did not finish in {self.seconds:g} "
                f"seconds. {cure}"
            ) from None

    def _combined(self, parts: Parts, batch: RewardBatch, index: int) -> Score:
        results = {name: values[index] for name, values in parts.items()}
        failures = {name: x.reason for name, x in results.items() if isinstance(x, Failed)}
        own = {name: None if isinstance(x, Failed) else x for name, x in results.items()}
        terms = [w * x for w, x in zip(self.weights, own.values(), strict=True) if x is not None]
        logged = {key: values[index] for key, values in batch.logged.items() if index < len(values)}
        numbers = {
            k: float(x) for k, x in logged.items() if isinstance(x, Real) and math.isfinite(x)
        }
        notes = {k: x for k, x in logged.items() if k not in numbers and x is not None}
        # A sum without the failed reward's part would rank the completion below its group.
        total = math.fsum(terms) if terms and not failures else None
        return Score(total, own, failures, numbers, notes)


def _check_sees(rewards: Sequence[Reward], pictured: str) -> None:
    """Refuse a reward that would score as if it saw the pictures of `pictured`, if any is named."""
    blind = next((reward for reward in rewards if reward.is_blind), None)
    if pictured and blind:
        raise RewardError(
            f"{pictured} has pictures, and the reward {blind.name} would score without them. "
            "Give a function, which gets them."
        )


class Rewards:
    """The rewards that the settings name, from which each table gets its `Scorer`."""

    def __init__(
        self,
        settings: RewardSettings,
        device: torch.device,
        is_needed: bool = True,
        has_environments: bool = False,
        shared: SharedByRewards | None = None,
    ) -> None:
        """Unless `is_needed`, there may be none, as where an environment pays."""
        self.settings, self.is_needed = settings, is_needed
        self._has_environments = has_environments  # from an `environment_factory`
        self.weights = settings.reward_weights or [1.0] * len(settings.reward)
        if len(self.weights) != len(settings.reward):
            raise UsageError(
                f"reward_weights has {len(self.weights)} numbers for {len(settings.reward)} "
                "rewards. Give one for each."
            )
        self._shared = shared or SharedByRewards(device, settings.reward_workers)
        self._is_alone = shared is None  # and not one task's, of several

    def scorer(self, table: Table) -> Scorer:
        """Load the rewards for a table, checked against its columns."""
        if self.is_needed and not self.settings.reward:
            hint = advice(table) or "For text that is already scored, give --algorithm ilql."
            raise UsageError(f"reward is missing: give --reward, --env or --agent. {hint.strip()}")
        rewards = [self._reward(source, table) for source in self.settings.reward]
        scorer = self._scorer(rewards, self.weights, table)
        if self._is_alone:
            self._shared.check_workers_are_used()
        return scorer

    def checker(self, table: Table) -> Scorer | None:
        """Load `eval_reward` for a held-out table."""
        checks = [self._reward(source, table) for source in self.settings.eval_reward]
        return self._scorer(checks, [1.0] * len(checks), table) if checks else None

    def _scorer(self, rewards: list[Reward], weights: Sequence[float], table: Table) -> Scorer:
        _check_sees(rewards, table.name if table.has_pictures else "")
        # Environments stay in this process, and so must the rewards that may read them.
        workers = None if self._has_environments else self._shared.workers_for(rewards)
        return Scorer(rewards, weights, self.settings.reward_timeout, workers)

    def _reward(self, source: object, table: Table) -> Reward:
        if isinstance(source, str):
            kind, colon, argument = source.partition(":")
            if source in ("math", "exact"):
                return answer_reward(source, table, self.settings.answer_column)
            if source == "code":
                return code_reward(table, self.settings.code_timeout)
            if source == "memory":
                raise UsageError("The reward 'memory' scores episodes. Give --memory, or its run.")
            if not colon:
                raise UsageError(
                    f"Unknown reward {source!r}. Use math, exact, code, regex:PATTERN, "
                    "model:NAME[:LABEL], judge:RUBRIC_FILE, FILE.py:FUNCTION or MODULE:FUNCTION."
                )
            if kind == "regex":
                return regex_reward(argument)
            if kind == "model":
                return self._shared.classifier(argument)
            if file := rubric_file(source):
                return judge_reward(file, table, self.settings)
        elif isinstance(source, torch.nn.Module) and hasattr(source, "config"):
            return self._shared.classifier(source)
        is_local = isinstance(source, LocalFunction)
        reward = function_reward(source, table, self._has_environments)
        return replace(reward, is_local=is_local, may_wait=not is_local)
