"""Make a step's lines of samples.jsonl, with what a reader of its episodes needs."""

import json
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np

from afterword._support.json_types import JsonObject, JsonValue
from afterword._support.secrets import without_known
from afterword.chat.pictures.picture import Picture
from afterword.rollouts.summary import sample_line
from afterword.trajectory import Trajectory

_MOST_CHARACTERS = 2000  # of one column; hidden tests or a document would swamp the log


def logged_samples(step: int, trajectories: Iterable[Trajectory]) -> list[JsonObject]:
    """Return a line for each trajectory. Only the first of a group has its row's columns."""
    lines, groups = [], set()
    for trajectory in trajectories:
        line = {"step": step} | sample_line(trajectory) | {"tokens": len(trajectory.action_ids)}
        if trajectory.advantage is not None:
            # Short, and the same however the sums behind it were rounded.
            line["advantage"] = round(float(f"{trajectory.advantage:.4g}"), 6) + 0.0
        if (trajectory.task, trajectory.group) not in groups:
            groups.add((trajectory.task, trajectory.group))
            columns = _columns(trajectory)
            line |= {"columns": columns} if columns else {}
        lines.append(line)
    return lines


def _columns(trajectory: Trajectory) -> JsonObject:
    """Return the row's columns, but for any that only repeats the prompt."""
    prompt = trajectory.prompt
    said = [prompt, *(x.get("content") for x in prompt)] if isinstance(prompt, list) else [prompt]
    repeated = set(map(_text, said))
    columns = {}
    for name, value in trajectory.columns.items():
        text = _text(value)
        if text not in repeated:
            is_text = isinstance(value, str) or len(text) > _MOST_CHARACTERS
            columns[str(name)] = text if is_text else json.loads(text, parse_constant=str)
    # Keys are masked first, or the cut might leave a part of one.
    return {name: _cut(x) for name, x in without_known(columns).items()} if columns else {}


def _text(value: JsonValue) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=_plain)


def _plain(value: object) -> JsonValue:
    """Stand in for what JSON has no form for. An object's address would differ on a resume."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return (
        str(value)
        if isinstance(value, Decimal | date | Path | Picture)
        else f"<{type(value).__name__}>"
    )


def _cut(value: JsonValue) -> JsonValue:
    is_long = isinstance(value, str) and len(value) > _MOST_CHARACTERS
    return f"{value[:_MOST_CHARACTERS]}…" if is_long else value
