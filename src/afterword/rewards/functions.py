"""Users' reward functions, in TRL's signature or verl's."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.rewards.reward import Batch, Completion, Reward
from afterword.user_code import Signature, name_of

_VERL = ["data_source", "solution_str", "ground_truth", "extra_info"]
_TRL = ["prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"]
_WITHOUT_THINKING = "completions_without_thinking"


def function_reward(function: Callable[..., Any], table: Table) -> Reward:
    signature, name = Signature(function), name_of(function)
    columns = [column for column in table.columns if column != "prompt"]
    if "solution_str" in signature.names:
        call, offered = _call_verl, _VERL
    elif "solution_strs" in signature.names:
        call, offered = _call_verl_batch, [f"{argument}s" for argument in _VERL]
    else:
        call, offered = partial(_call_trl, columns=columns), [*_TRL, _WITHOUT_THINKING, *columns]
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
    return Reward(name, partial(call, function, signature))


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
        "trainer_state": SimpleNamespace(global_step=batch.step, max_steps=batch.steps),
        "log_metric": log_metric,
        "log_extra": lambda column, values: batch.logged.update({column: list(values)}),
    }
    if _WITHOUT_THINKING in signature.names:
        offered[_WITHOUT_THINKING] = [_as_reply(c, c.answer) for c in rows]
    return function(**signature.select(offered))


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
    return dict(zip(_VERL, values, strict=True)) | {"extra_info": dict(values[-1] or {})}


def _call_verl(function: Callable[..., Any], signature: Signature, batch: Batch) -> Any:
    results = [function(**signature.select(_verl_arguments(c))) for c in batch.completions]
    return _gathered(results) if inspect.isawaitable(results[0]) else results


def _call_verl_batch(function: Callable[..., Any], signature: Signature, batch: Batch) -> Any:
    rows = [_verl_arguments(completion) for completion in batch.completions]
    return function(**signature.select({f"{key}s": [row[key] for row in rows] for key in _VERL}))


async def _gathered(results: list[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*results)
