"""Follow a run's log while it is written, cut back by a resume, or deleted."""

import io
import json
import math
import re
from bisect import bisect_left
from pathlib import Path
from typing import BinaryIO, NamedTuple

from afterword._support.json_types import JsonObject, JsonValue
from afterword.errors import UsageError

_STEP = re.compile(rb'\{\s*"step":\s*(\d+)')
_BYTES_AT_ONCE = 2**20
_BYTES_REMEMBERED = 4096
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # a browser refuses NaN


def check_inside(path: Path) -> None:
    """Refuse a run's file that is a link to somewhere else, since the view would serve it."""
    if path.is_symlink() and not path.resolve().is_relative_to(path.parent.resolve()):
        raise UsageError(f"{path.name} is a link that leads out of its run, so it is not read.")


class Place(NamedTuple):
    """Where a step's lines begin in a log, or would begin."""

    position: int
    step: int | None  # of the line that begins there
    previous: int | None  # the step of the line before it


class Log:
    """A reader of a log's whole lines, or of one step's, that goes on where it stopped."""

    def __init__(self, path: Path, step: int | None = None) -> None:
        self.path = path
        self.position = 0 if step is None else self.place(step).position
        self.end = math.inf if step is None else self.place(step + 1).position
        self.damaged = 0  # lines that were not a JSON object with a step
        self._latest = b""

    def was_rewritten(self) -> bool:
        """Check whether what was read last is gone, as it is after a resume."""
        with self._open() as file:
            file.seek(self.position - len(self._latest))
            return file.read(len(self._latest)) != self._latest

    def read(self) -> list[tuple[int, JsonObject]] | None:
        """Return some more lines with their positions, or None at the end."""
        if self.position >= self.end:
            return None
        with self._open() as file:
            file.seek(self.position)
            texts = file.readlines(int(min(_BYTES_AT_ONCE, self.end - self.position)))
        positions = []
        for text in texts:
            # A line with no end is still being written, or its writer was killed.
            if text.endswith(b"\n") and self.position < self.end:
                positions.append(self.position)
                self.position += len(text)
        texts = texts[: len(positions)]
        if not texts:
            return None
        self._latest = b"".join(texts[-64:])[-_BYTES_REMEMBERED:]
        lines = [x for x in zip(positions, _decoded(texts), strict=True) if _is_line(x[1])]
        self.damaged += len(texts) - len(lines)
        return lines

    def lines_at(self, positions: list[int]) -> list[JsonObject]:
        texts = []
        with self._open() as file:
            for position in positions:
                file.seek(position)
                texts.append(file.readline())
        lines = _decoded(texts)
        if not all(map(_is_line, lines)):
            raise UsageError(f"{self.path.name} changed while it was read. Try again.")
        return lines

    def size(self) -> int:
        with self._open() as file:
            return file.seek(0, io.SEEK_END)

    def place(self, step: float) -> Place:
        """Find the first line of this step or a later one. Steps only rise, so this bisects."""
        with self._open() as file:

            def is_reached(position: int) -> bool:
                found = _next_line(file, position)[1]
                return found is None or found >= step

            point = bisect_left(range(file.seek(0, io.SEEK_END) + 1), True, key=is_reached)
            previous = _next_line(file, point - 1)[1] if point else None
            return Place(*_next_line(file, point), previous)

    def last_step(self) -> int | None:
        return self.place(math.inf).previous

    def _open(self) -> BinaryIO:
        check_inside(self.path)
        try:
            return self.path.open("rb")
        except FileNotFoundError:
            return io.BytesIO()


def _next_line(file: BinaryIO, position: int) -> tuple[int, int | None]:
    """Return the position and the step of the first whole line from `position` on."""
    file.seek(max(position - 1, 0))
    if position:
        file.readline()
    while True:
        start = file.tell()
        text = file.readline()
        if not text.endswith(b"\n"):
            return start, None
        match = _STEP.match(text)
        if match:
            return start, int(match[1])


def _decoded(texts: list[bytes]) -> list[JsonValue]:
    """Decode lines, with None for a bad one. Decoded together, they share their keys' memory."""
    lines = _json(b"[" + b",".join(texts) + b"]")
    if isinstance(lines, list) and len(lines) == len(texts):
        return lines
    return [_json(text) for text in texts]


def _json(text: bytes) -> JsonValue:
    try:
        return _DECODER.decode(text.decode())
    except (ValueError, RecursionError):
        return None


def _is_line(line: JsonValue) -> bool:
    return isinstance(line, dict) and isinstance(line.get("step"), int)
