"""Users' reward functions, in TRL's signature or verl's."""

import asyncio
import inspect
import math
import os
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from afterword.errors import UsageError
from afterword.rewards.reward import Batch, Completion, Reward
from afterword.user_code.containment import copied
from afterword.user_code.functions import Signature, load_function, name_of

if TYPE_CHECKING:  # workers have no use for the readers of tables, which are slow to import
    from afterword.data.table import Table

_VERL = ["data_source", "solution_str", "ground_truth", "extra_info"]
_TRL = ["prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"]
_WITHOUT_THINKING = "completions_without_thinking"


class _Function:
    """Calls a user's function on a batch, in the form that its signature asks for."""

    def __init__(self, source: Any, columns: list[str]) -> None:
        self.source, self.columns = source, columns
        self.function = load_function(source, "reward")
        self.signature = Signature(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker imports a named function itself, so its module may hold locks and clients.
        return _Function, (self.source, self.columns)

    def __call__(self, batch: Batch) -> Any:
        if "solution_str" in self.signature.names:
            return _call_verl(self.function, self.signature, batch)
        if "solution_strs" in self.signature.names:
            return _call_verl_batch(self.function, self.signature, batch)
        return _call_trl(self.function, self.signature, batch, self.columns)


def function_reward(source: Any, table: "Table") -> Reward:
    """`source` is FILE.py:NAME, MODULE:NAME, or the function itself."""
    call = _Function(source, [column for column in table.columns if column != "prompt"])
    signature, name = call.signature, name_of(call.function)
    if "solution_str" in signature.names:
        offered = _VERL
    elif "solution_strs" in signature.names:
        offered = [f"{argument}s" for argument in _VERL]
    else:
        offered = [*_TRL, _WITHOUT_THINKING, *call.columns]
    if missing := signature.missing(offered):
        raise UsageError(
            f"The reward {name} needs the argument {missing[0]!r}, which is not a column of "
            f"{table.name}. It can take: {', '.join(offered)}."
        )
    if {"ground_truth", "ground_truths"} & set(offered) & set(signature.required):
        for index, row in enumerate(table.rows):
            if ground_truth(row) is None:
                raise UsageError(
                    f"{table.where(index)} has no ground truth for the reward {name}. "
                    "Add the column reward_model.ground_truth, ground_truth or answer."
                )
    is_async = any(map(inspect.iscoroutinefunction, (call.function, type(call.function).__call__)))
    return Reward(name, call, per_completion=offered is _VERL, is_async=is_async)


def ground_truth(row: dict[str, Any]) -> Any:
    """Where verl keeps it, or else in a column of a usual name."""
    row = {name.lower(): value for name, value in row.items()}
    if isinstance(row.get("reward_model"), dict):
        row = row | row["reward_model"]
    return row.get("ground_truth", row.get("answer"))


def _call_trl(
    function: Callable[..., Any], signature: Signature, batch: Batch, columns: list[str]
) -> Any:
    rows = batch.completions

    def log_metric(name: str, value: float) -> None:
        batch.logged[name] = [value] * len(rows)

    offered: dict[str, Any] = {name: [c.row.get(name) for c in rows] for name in columns}
    offered |= {
        "prompts": [c.row["prompt"] for c in rows],
        "completions": [_as_reply(c, c.text) for c in rows],
        "completion_ids": [list(c.ids) for c in rows],
        "trainer_state": _trainer_state(batch),
        "log_metric": log_metric,
        "log_extra": lambda column, values: batch.logged.update({column: list(values)}),
    }
    if _WITHOUT_THINKING in signature.names:
        offered[_WITHOUT_THINKING] = [_as_reply(c, c.answer) for c in rows]
    return function(**copied(signature.select(offered)))


def _trainer_state(batch: Batch) -> SimpleNamespace:
    """The fields of transformers' `TrainerState` that have a meaning here."""
    return SimpleNamespace(
        global_step=batch.step,
        max_steps=batch.steps,
        epoch=batch.epochs * batch.step / max(batch.steps, 1),
        num_train_epochs=math.ceil(batch.epochs),
        is_world_process_zero=os.environ.get("RANK", "0") == "0",
        is_local_process_zero=os.environ.get("LOCAL_RANK", "0") == "0",
    )


def _as_reply(completion: Completion, text: str) -> str | list[dict[str, str]]:
    is_chat = isinstance(completion.row["prompt"], list)
    return [{"role": "assistant", "content": text}] if is_chat else text


def _verl_arguments(completion: Completion) -> dict[str, Any]:
    row = completion.row
    values: list[Any] = [
        row.get("data_source"),
        completion.text,
        ground_truth(row),
        row.get("extra_info"),
    ]
    arguments = dict(zip(_VERL, values, strict=True)) | {"extra_info": dict(values[-1] or {})}
    return copied(arguments)


def _call_verl(function: Callable[..., Any], signature: Signature, batch: Batch) -> Any:
    results = [function(**signature.select(_verl_arguments(c))) for c in batch.completions]
    return _gathered(results) if inspect.isawaitable(results[0]) else results


def _call_verl_batch(function: Callable[..., Any], signature: Signature, batch: Batch) -> Any:
    rows = [_verl_arguments(completion) for completion in batch.completions]
    return function(**signature.select({f"{key}s": [row[key] for row in rows] for key in _VERL}))


async def _gathered(results: list[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*results)
