"""Call users' reward functions, in TRL's signature or verl's."""

import asyncio
import inspect
import math
import os
from collections import defaultdict
from collections.abc import Awaitable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from afterword.chat.messages import REASONING_KEYS, Json
from afterword.chat.pictures.parts import opened
from afterword.errors import UsageError
from afterword.rewards.reward import Completion, Reward, RewardBatch
from afterword.user_code.containment import copied
from afterword.user_code.functions import Signature, load_function, name_of

if TYPE_CHECKING:  # workers have no use for the readers of tables, which are slow to import
    from afterword.data.table import Table

_VERL = ["data_source", "solution_str", "ground_truth", "extra_info"]
_TRL = ["prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"]
_WITHOUT_THINKING = "completions_without_thinking"


class _Function:
    """A user's reward function, called on a batch in the form that its signature asks for."""

    def __init__(self, source: object, columns: list[str]) -> None:
        self.source, self.columns = source, columns
        self.function = load_function(source, "reward")
        self.signature = Signature(self.function)

    def __reduce__(self) -> tuple[object, ...]:
        # A worker imports a named function itself, so its module may hold locks and clients.
        return _Function, (self.source, self.columns)

    def __call__(self, batch: RewardBatch) -> Any:
        names, select = self.signature.names, self.signature.select
        if "solution_str" in names:
            results = [self.function(**select(_verl_arguments(c))) for c in batch.completions]
            return _gathered(results) if inspect.isawaitable(results[0]) else results
        if "solution_strs" in names:
            each = [_verl_arguments(c) for c in batch.completions]
            return self.function(**select({f"{key}s": [x[key] for x in each] for key in _VERL}))
        arguments = select(_trl_arguments(batch, self.columns, names))
        is_shown = any(c.has_pictures for c in batch.completions)
        arguments = copied(opened(arguments) if is_shown else arguments)
        if batch.completions[0].environment is not None:  # the instances, and not copies
            arguments |= select({"environments": [c.environment for c in batch.completions]})
        return self.function(**arguments)


def function_reward(source: object, table: "Table", has_environments: bool = False) -> Reward:
    """Load a user's function as a reward, and check that the table has what it needs.

    `source` is FILE.py:NAME, MODULE:NAME, or the function itself.
    """
    call = _Function(source, [column for column in table.columns if column != "prompt"])
    signature, name = call.signature, name_of(call.function)
    if "solution_str" in signature.names:
        offered = _VERL
    elif "solution_strs" in signature.names:
        offered = [f"{argument}s" for argument in _VERL]
    else:
        offered = [*_TRL, _WITHOUT_THINKING, *call.columns]
        offered += ["environments"] if has_environments else []
    signature.check(offered, f"The reward {name}", table.name)
    if {"ground_truth", "ground_truths"} & set(offered) & set(signature.required):
        for index, row in enumerate(table.rows):
            if ground_truth(row) is None:
                raise UsageError(
                    f"{table.where(index)} has no ground truth for the reward {name}. "
                    "Add the column reward_model.ground_truth, ground_truth or answer."
                )
    is_async = any(map(inspect.iscoroutinefunction, (call.function, type(call.function).__call__)))
    return Reward(name, call, per_completion=offered is _VERL, is_async=is_async)


def ground_truth(row: Json) -> Any:
    """Return a row's answer, from where verl keeps it or from a column of a usual name."""
    row = {name.lower(): value for name, value in row.items()}
    if isinstance(row.get("reward_model"), dict):
        row = row | row["reward_model"]
    return row.get("ground_truth", row.get("answer"))


def _trl_arguments(batch: RewardBatch, columns: list[str], named: list[str]) -> Json:
    completions = batch.completions

    reported: dict[str, list[float]] = defaultdict(list)

    def log_metric(name: str, value: float) -> None:
        reported[name].append(float(value))  # several values of one name are averaged, as in TRL
        batch.logged[name] = [sum(reported[name]) / len(reported[name])] * len(completions)

    offered: Json = {name: [c.row.get(name) for c in completions] for name in columns}
    offered |= {
        "prompts": [c.row["prompt"] for c in completions],
        "completions": [as_reply(c, has_thinking=True) for c in completions],
        "completion_ids": [list(c.ids) for c in completions],
        "trainer_state": _trainer_state(batch),
        "log_metric": log_metric,
        "log_extra": lambda column, values: batch.logged.update({column: list(values)}),
    }
    if _WITHOUT_THINKING in named:
        offered[_WITHOUT_THINKING] = [as_reply(c, has_thinking=False) for c in completions]
    return offered


def _trainer_state(batch: RewardBatch) -> SimpleNamespace:
    """Imitate the fields of transformers' `TrainerState` that have a meaning here."""
    return SimpleNamespace(
        global_step=batch.step,
        max_steps=batch.steps,
        epoch=batch.epochs * batch.step / max(batch.steps, 1),
        num_train_epochs=math.ceil(batch.epochs),
        is_world_process_zero=os.environ.get("RANK", "0") == "0",
        is_local_process_zero=os.environ.get("LOCAL_RANK", "0") == "0",
    )


def as_reply(completion: Completion, has_thinking: bool) -> str | list[Json]:
    """Return a completion in its prompt's form: text, or messages."""
    text = completion.text if has_thinking else completion.answer
    if not isinstance(completion.row["prompt"], list):
        return text
    messages = completion.messages or [{"role": "assistant", "content": text}]
    hidden = () if has_thinking else REASONING_KEYS
    return [{k: x for k, x in message.items() if k not in hidden} for message in messages]


def _verl_arguments(completion: Completion) -> Json:
    row, extra_info = completion.row, dict(completion.row.get("extra_info") or {})
    values = [row.get("data_source"), completion.text, ground_truth(row), extra_info]
    return copied(dict(zip(_VERL, values, strict=True)))


async def _gathered(results: list[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*results)
