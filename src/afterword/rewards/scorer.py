"""Several rewards as one weighted sum, with each one's result checked."""

import inspect
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial
from numbers import Real
from typing import Any, NamedTuple

from afterword import time_limit
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.rewards.builtin import answer_reward, regex_reward
from afterword.rewards.functions import function_reward
from afterword.rewards.reward import Batch, Reward
from afterword.settings.shared import RewardSettings
from afterword.user_code import describe, load_function


class Score(NamedTuple):
    total: float | None  # None only if every reward abstained
    parts: dict[str, float | None]
    notes: dict[str, Any]  # what rewards logged that is not a number


class Scorer:
    def __init__(self, rewards: Sequence[Reward], weights: Sequence[float], seconds: float) -> None:
        names = [reward.name for reward in rewards]
        self.rewards = [
            replace(reward, name=f"{name}_{index + 1}" if names.count(name) > 1 else name)
            for index, (name, reward) in enumerate(zip(names, rewards, strict=True))
        ]
        self.weights, self.seconds = weights, seconds

    def score(self, batch: Batch) -> list[Score]:
        """Async rewards run alongside each other, and alongside the plain ones after them."""
        started = [(time.monotonic(), self._start(reward, batch)) for reward in self.rewards]
        parts = {}
        for reward, (began, result) in zip(self.rewards, started, strict=True):
            if isinstance(result, Future):
                left = began + self.seconds - time.monotonic()
                result = self._guarded(reward, partial(time_limit.wait, result, left))
            parts[reward.name] = _checked(reward.name, result, batch)
        return [self._combined(parts, batch, index) for index in range(len(batch.completions))]

    def _start(self, reward: Reward, batch: Batch) -> Any:
        call = partial(time_limit.call, partial(reward.score, batch), self.seconds)
        result = self._guarded(reward, call)
        return time_limit.start(result) if inspect.isawaitable(result) else result

    def _guarded(self, reward: Reward, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except time_limit.OutOfTime:
            raise UsageError(
                f"The reward {reward.name} timed out: it did not finish in {self.seconds:g} "
                "seconds. Make it faster, or raise reward_timeout."
            ) from None
        except Exception as error:
            raise UsageError(
                f"The reward {reward.name} raised {describe(error)}. Mend it, or return None for "
                "a completion that it cannot score."
            ) from error

    def _combined(self, parts: dict[str, list[float | None]], batch: Batch, index: int) -> Score:
        own = {name: values[index] for name, values in parts.items()}
        terms = [w * x for w, x in zip(self.weights, own.values(), strict=True) if x is not None]
        logged = {key: values[index] for key, values in batch.logged.items() if index < len(values)}
        numbers = {
            k: float(x) for k, x in logged.items() if isinstance(x, Real) and math.isfinite(x)
        }
        notes = {k: x for k, x in logged.items() if k not in numbers and x is not None}
        return Score(math.fsum(terms) if terms else None, {**numbers, **own}, notes)


class Rewards:
    """The rewards that the settings name. `scorer` checks them against one table's columns."""

    def __init__(self, settings: RewardSettings, device: Any) -> None:
        self.settings = settings
        self.weights = settings.reward_weights or [1.0] * len(settings.reward)
        if len(self.weights) != len(settings.reward):
            raise UsageError(
                f"reward_weights has {len(self.weights)} numbers for {len(settings.reward)} "
                "rewards. Give one for each."
            )
        self._classifier = cache(partial(_classifier, device=device))  # shared with held-out data

    def scorer(self, table: Table) -> Scorer:
        if not self.settings.reward and self.settings.env is None:
            raise UsageError(
                "reward is missing: give --reward or --env. For text that is already scored, "
                "give --algorithm ilql."
            )
        rewards = [self._reward(source, table) for source in self.settings.reward]
        return Scorer(rewards, self.weights, self.settings.reward_timeout)

    def _reward(self, source: Any, table: Table) -> Reward:
        if isinstance(source, str):
            kind, colon, argument = source.partition(":")
            if source in ("math", "exact"):
                return answer_reward(source, table, self.settings.answer_column)
            if source == "memory":
                raise UsageError("The reward 'memory' scores episodes. Give --memory, or its run.")
            if not colon:
                raise UsageError(
                    f"Unknown reward {source!r}. Use math, exact, regex:PATTERN, "
                    "model:NAME[:LABEL], FILE.py:FUNCTION or MODULE:FUNCTION."
                )
            if kind == "regex":
                return regex_reward(argument)
            if kind == "model":
                return self._classifier(argument)
        return function_reward(load_function(source, "reward"), table)


def _classifier(spec: str, device: Any) -> Reward:
    from afterword.rewards.classifier import Classifier  # imports transformers

    classifier = Classifier(spec, device)
    return Reward(classifier.name, classifier)


def _checked(name: str, result: Any, batch: Batch) -> list[float | None]:
    expected = len(batch.completions)
    result = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(result, list | tuple):
        raise UsageError(
            f"The reward {name} returned {result!r:.40}; it must return a list of {expected} "
            "numbers, one for each completion."
        )
    if len(result) != expected:
        raise UsageError(
            f"The reward {name} returned {len(result)} scores, and {expected} were expected: "
            "one for each completion."
        )
    scores: list[float | None] = []
    for index, (value, completion) in enumerate(zip(result, batch.completions, strict=True)):
        if isinstance(value, Mapping) and "score" in value:  # verl's form
            for key in value.keys() - {"score"}:
                batch.logged.setdefault(f"{name}/{key}", [None] * expected)[index] = value[key]
            value = value["score"]
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
            raise UsageError(
                f"{completion.where}: the reward {name} returned {value!r:.40}. It must return a "
                "finite number, or None for a completion that it cannot score."
            )
        scores.append(None if value is None else float(value))
    return scores
