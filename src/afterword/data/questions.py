"""Find the prompts of stored replies, in a table that has no column called `prompt`."""

import os
from collections.abc import Sequence
from dataclasses import replace

from afterword._support.cells import parsed, plain
from afterword._support.json_types import JsonObject
from afterword.data.kinds import CHAT_COLUMNS, QUESTION_COLUMNS
from afterword.data.table import Table


def question_column(table: Table, replies: Sequence[str]) -> str | None:
    """Find the column that the `replies` answer; None if there is none, or they hold its text."""
    for column in filter(None, map(table.find, (*CHAT_COLUMNS, *QUESTION_COLUMNS))):
        rows = [row for row in table.rows if _is_question(row.get(column))]
        if rows and column not in replies:
            is_held = len(replies) > 1 and all(_is_held(row, column, replies) for row in rows)
            return None if is_held else column
    return None


def with_input_unpacked(table: Table) -> Table:
    """Split OpenAI's `input`, an object, into its messages and a column `tools`."""
    column = table.find("input")
    if column is None or table.find("prompt"):
        return table
    inputs = [_openai_input(row.get(column)) for row in table.rows]
    if not any(inputs):
        return table
    rows = [
        row | {column: own["messages"], "tools": own.get("tools")} if own else row
        for row, own in zip(table.rows, inputs, strict=True)
    ]
    return replace(table, rows=rows)


def _openai_input(cell: object) -> JsonObject | None:
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        cell = parsed(cell)
    return plain(cell) if isinstance(cell, dict) and "messages" in cell else None


def _is_question(cell: object) -> bool:
    cell = plain(cell)
    if isinstance(cell, list):
        return bool(cell) and isinstance(cell[0], dict)
    return isinstance(cell, str) and bool(cell.strip())


def _is_held(row: JsonObject, column: str, replies: Sequence[str]) -> bool:
    """Check whether the sides of a pair are texts whose common beginning has the question."""
    question, sides = plain(row[column]), [row.get(name) for name in replies]
    if isinstance(question, list):
        question = question[0].get("content") or question[0].get("value")
    texts = [side for side in sides if isinstance(side, str) and side.strip()]
    if not isinstance(question, str) or not texts:
        return False
    return question.strip() in os.path.commonprefix(texts)  # noqa: RUF071 - these are not paths
