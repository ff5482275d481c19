"""Read preference pairs: a chosen and a rejected reply to one prompt."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from afterword._support.json_types import JsonValue
from afterword.chat.messages import Chat, unpacked_reply
from afterword.data.kinds import CHOSEN_COLUMNS, REJECTED_COLUMNS, required
from afterword.data.samples import Sample, SampleReader
from afterword.data.scored import number
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.settings.data import DataSettings, PairColumns

log = logging.getLogger(__name__)

EMPTY, EQUAL = "a side is empty", "the sides are equal"
_LAST_WORD = re.compile(r"(?: |(?<=\s))\S{0,32}\Z")


@dataclass(frozen=True, slots=True)
class Pair:
    """One row's two samples. Each has the prompt in it."""

    chosen: Sample
    rejected: Sample
    margin: float = 0.0  # by which a reward model should prefer the chosen one


class LeftOut:
    """The rows of a table whose pairs cannot be learned from, by reason."""

    def __init__(self, table: Table) -> None:
        self.name, self.total = table.name, len(table.rows)
        self._sources = replace(table, rows=[])  # which numbers rows, and need not keep them
        self.rows: dict[str, list[int]] = defaultdict(list)

    def __len__(self) -> int:
        return sum(map(len, self.rows.values()))

    def add(self, row: int, reason: str) -> None:
        self.rows[reason].append(row)

    def report(self, most_named: int | None = 20) -> None:
        """Count and name the rows in a warning, or in an error if no pair is left."""
        parts = []
        for reason, rows in self.rows.items():
            named = [self._named(row) for row in sorted(rows)[:most_named]]
            more = f" and {len(rows) - len(named):,} more" if len(named) < len(rows) else ""
            listed = f"row{'s' * (len(rows) > 1)} {', '.join(named)}{more}"
            parts.append(f"{len(rows):,} where {reason} ({listed})")
        if len(self) == self.total:
            raise UsageError(f"{self.name} has no pair to learn from. It has {'; '.join(parts)}.")
        if parts:
            counts = f"{len(self):,} of the {self.total:,} pairs"
            log.warning("Left out %s in %s: %s.", counts, self.name, "; ".join(parts))

    def _named(self, row: int) -> str:
        name, number = self._sources.place(row)
        return str(number) if name == self.name else f"{number} of {name}"


def read_pairs(
    table: Table, settings: DataSettings, named: PairColumns, left_out: LeftOut, with_margins: bool
) -> Iterator[Pair]:
    """Yield each row's pair. One with an empty side or equal sides goes to `left_out`."""
    columns = [
        required(table, named.chosen_column, "chosen_column", CHOSEN_COLUMNS),
        required(table, named.rejected_column, "rejected_column", REJECTED_COLUMNS),
    ]
    reader = SampleReader(table, settings, columns, are_outputs=True)
    margin = table.find("margin") if with_margins else None
    for index, row in enumerate(table.rows):
        where = table.where(index)
        cells = [unpacked_reply(row.get(column), f"{where}: {column!r}") for column in columns]
        if any(map(_is_blank, cells)):
            left_out.add(index, EMPTY)
            continue
        chosen, rejected = _sides(reader, index, columns, cells)
        if chosen == rejected:
            left_out.add(index, EQUAL)
        elif not (_has_reply(chosen) and _has_reply(rejected)):
            left_out.add(index, EMPTY)
        else:
            size = number(row.get(margin), f"{where}: {margin!r}") if margin else 0.0
            yield Pair(chosen, rejected, size)


def _sides(
    reader: SampleReader, index: int, columns: list[str], cells: list[JsonValue]
) -> list[Sample]:
    where = reader.table.where(index)
    for column, cell in zip(columns, cells, strict=True):
        is_chat = isinstance(cell, list | tuple) and isinstance(cell[0], dict)
        if not (is_chat or isinstance(cell, str)):
            raise UsageError(f"{where}: {column!r} must be text or messages; found {cell!r:.40}.")
    sides = reader.samples(index)
    chosen, rejected = (side.content for side in sides)
    if type(chosen) is not type(rejected):
        raise UsageError(f"{where} has text on one side and messages on the other. Use one form.")
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        return sides
    prompt = _common_beginning(chosen, rejected)
    texts = zip(sides, (chosen, rejected), strict=True)
    return [replace(side, content=[prompt, text[len(prompt) :]]) for side, text in texts]


def _common_beginning(first: str, second: str) -> str:
    """Find the prompt of two texts. The word in which they part belongs to the replies."""
    common = os.path.commonprefix([first, second])  # noqa: RUF071 - these are not paths
    has_ended = not (first[len(common) :].strip() and second[len(common) :].strip())
    if has_ended and _awaits_reply(common):
        return common
    common = common.rstrip() if has_ended else common
    word = _LAST_WORD.search(common, max(len(common) - 40, 0))
    return common[: word.start()] if word else common


def _awaits_reply(text: str) -> bool:
    """Check whether text ends with a speaker's label, such as `Assistant:`."""
    return text.rstrip().endswith(":")


def _is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, list | tuple) and not cell)


def _has_reply(sample: Sample) -> bool:
    if not isinstance(sample.content, Chat):
        # An empty reply to anything but a speaker's label teaches where to stop.
        return bool(sample.content[1].strip()) or not _awaits_reply(sample.content[0])
    replies = (
        x for x in sample.content.messages if x["role"] == "assistant" and x.get("weight", 1)
    )
    return bool(sample.completion) or any(
        x.get("content", "").strip() or "tool_calls" in x or "thinking" in x for x in replies
    )
