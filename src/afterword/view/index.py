"""An index of a log of samples, by which they are filtered, searched and sorted.

It is SQLite's temporary database, so nothing is written to the run or left behind.
"""

import math
import re
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from afterword._support.json_types import JsonObject, JsonValue
from afterword.errors import UsageError
from afterword.view.episodes import ending_of, length_of, number, searched_text
from afterword.view.logs import Log
from afterword.view.query import Query

# Texts have their own tables, so that a sort reads only numbers.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -16000;
CREATE TABLE samples (
    id INTEGER PRIMARY KEY, position, opening, step, grp, member, prompt, task, row, reward,
    advantage, checked, length, ending
);
CREATE TABLE replies (id INTEGER PRIMARY KEY, prompt, text);
CREATE TABLE prompts (id INTEGER PRIMARY KEY, text);
CREATE TABLE found (id INTEGER PRIMARY KEY);
"""
_NUMBERS = {name: name for name in ("step", "row", "reward", "advantage", "length")}
_NUMBERS["check"] = "checked"
_FIXED_COLUMNS = 14  # of samples; each reward adds one
_MOST_PARTS = 200


class SampleIndex:
    """The index of all of a log's samples, or of one step's."""

    def __init__(self, path: Path, step: int | None = None) -> None:
        self._path, self._only_step = path, step
        self._clear()

    def close(self) -> None:
        self._database.close()

    def update(self, seconds: float = math.inf) -> bool:
        """Index the log's new lines for about so long. Returns whether all of them are in."""
        if self.log.was_rewritten():
            self.close()
            self._clear()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            lines = self.log.read()
            if lines is None:
                return True
            try:
                self._add(lines)
            except BaseException:  # or those lines would be missing for good
                self.close()
                self._clear()
                raise
        return False

    def count(self, query: Query) -> int:
        where, values = self._where(query)
        return self._database.execute(f"SELECT count(*) FROM samples {where}", values).fetchone()[0]

    def find(self, query: Query, limit: int = -1, offset: int = 0) -> Iterator[JsonObject]:
        """Yield the samples' lines. Each gains its row's `columns`, and its `place` in its step."""
        where, values = self._where(query)
        order = f"ORDER BY {self._order(query)} LIMIT {limit} OFFSET {offset}"
        return self._lines(f"{where} {order}", values)

    def group(self, step: int, group: int) -> list[JsonObject]:
        return list(self._lines("WHERE step = ? AND grp = ?", [step, group]))

    def visits(self, line: JsonObject) -> list[tuple[int, int, float | None, float | None]]:
        """List each group that had this line's prompt: step, group, mean reward and mean check."""
        return self._database.execute(
            "SELECT step, grp, avg(reward), avg(checked) FROM samples WHERE prompt = ? "
            "GROUP BY step, grp ORDER BY step, grp",
            [_prompt_id(line)],
        ).fetchall()

    @property
    def groups(self) -> int:
        """The number of groups in the latest step."""
        return len(self._groups)

    def _clear(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self.size = 0
        self.tasks: set[str] = set()
        self.parts: dict[str, str] = {}  # each reward's column, by its name
        self.has_check = False
        self._step: int | None = None
        # For each group of that step: its number, its first line's position, and its members.
        self._groups: dict[tuple[str, str], list[int]] = {}
        self._search, self._searched = "", 0
        self.log = Log(self._path, self._only_step)

    def _add(self, lines: list[tuple[int, JsonObject]]) -> None:
        for name in dict.fromkeys(x for _, line in lines for x in _parts(line)):
            self._add_part(name)
        samples, replies, prompts = [], [], {}
        for position, line in lines:
            self.size += 1
            task, prompt, parts = str(line.get("task") or ""), _prompt_id(line), _parts(line)
            group, opening, member = self._join_group(line, task, position)
            if prompt not in prompts:
                prompts[prompt] = searched_text(line.get("prompt"), line.get("columns"))
            texts = [line.get("completion"), line.get("messages"), line.get("notes")]
            replies.append((self.size, prompt, searched_text(*texts)))
            place = self.size, position, opening, line["step"], group, member, prompt, task
            numbers = [number(line.get(x)) for x in ("row", "reward", "advantage", "check")]
            scores = [number(parts.get(name)) for name in self.parts]
            samples.append((*place, *numbers, length_of(line), ending_of(line), *scores))
            self.tasks.add(task)
            self.has_check = self.has_check or "check" in line
        with self._database as database:
            marks = ",".join("?" * (_FIXED_COLUMNS + len(self.parts)))
            database.executemany(f"INSERT INTO samples VALUES ({marks})", samples)
            database.executemany("INSERT INTO replies VALUES (?, ?, ?)", replies)
            database.executemany("INSERT OR IGNORE INTO prompts VALUES (?, ?)", prompts.items())

    def _add_part(self, name: str) -> None:
        if name in self.parts:
            return
        if len(self.parts) == _MOST_PARTS:
            raise UsageError(
                f"{self._path.name} has over {_MOST_PARTS} rewards, which is the limit."
            )
        self.parts[name] = f"part{len(self.parts)}"
        self._database.execute(f"ALTER TABLE samples ADD COLUMN {self.parts[name]}")

    def _join_group(self, line: JsonObject, task: str, position: int) -> tuple[int, ...]:
        if line["step"] != self._step:
            self._step, self._groups = line["step"], {}
        key = task, str(line.get("group"))
        entry = self._groups.setdefault(key, [len(self._groups), position, -1])
        entry[2] += 1
        return tuple(entry)

    def _lines(self, clauses: str, values: list[JsonValue]) -> Iterator[JsonObject]:
        select = f"SELECT position, opening, grp, member FROM samples {clauses}"
        cursor = self._database.execute(select, values)
        for rows in iter(lambda: cursor.fetchmany(256), []):
            lines = self.log.lines_at([row[0] for row in rows])
            starts = list({row[1] for row in rows})
            openings = dict(zip(starts, self.log.lines_at(starts), strict=True))
            for line, (_, opening, group, member) in zip(lines, rows, strict=True):
                if "columns" in openings[opening]:  # only a group's first line has them
                    line["columns"] = openings[opening]["columns"]
                yield line | {"place": [group, member]}

    def _where(self, query: Query) -> tuple[str, list[JsonValue]]:
        equal = {"step": query.step, "task": query.task or None, "ending": query.ending or None}
        tests: list[tuple[str, JsonValue]] = [
            (f"{name} = ?", value) for name, value in equal.items() if value is not None
        ]
        for field, operator, value in query.conditions():
            tests.append((f"{self._column(field, _NUMBERS)} {operator} ?", value))
        clauses = [clause for clause, _ in tests]
        if query.search:
            self._fill_found(searched_text(query.search))
            clauses.append("id IN found")
        return f"WHERE {' AND '.join(clauses) or 1}", [value for _, value in tests]

    def _fill_found(self, text: str) -> None:
        """Search only the samples that came after the last time, unless the text is new."""
        pattern = "*" + re.sub(r"[*?\[]", r"[\g<0>]", text) + "*"
        with self._database as database:
            if text != self._search:
                database.execute("DELETE FROM found")
                self._search, self._searched = text, 0
            if self._searched < self.size:
                database.execute(
                    "INSERT INTO found SELECT id FROM replies WHERE id > :after AND (text GLOB "
                    ":pattern OR prompt IN (SELECT id FROM prompts WHERE text GLOB :pattern))",
                    {"after": self._searched, "pattern": pattern},
                )
                self._searched = self.size

    def _order(self, query: Query) -> str:
        direction = "DESC" if query.descending else "ASC"
        if query.sort == "step":
            return f"id {direction}" if query.step is None else "id"
        others = {"task": "task", "ending": "ending"}
        if self.has_check:
            others["disagreement"] = self._disagreement() if query.sort == "disagreement" else ""
        return f"{self._column(query.sort, _NUMBERS | others)} {direction} NULLS LAST, id"

    def _disagreement(self) -> str:
        """Return SQL for the reward less the check, each scaled down if it spans more than 1."""
        spans = self._database.execute(
            "SELECT max(reward) - min(reward), max(checked) - min(checked) FROM samples"
        ).fetchone()
        reward, check = (float(max(span or 0, 1)) for span in spans)
        return f"reward / {reward!r} - checked / {check!r}"

    def _column(self, field: str, own: dict[str, str]) -> str:
        known = self.parts | {f"rewards/{x}": column for x, column in self.parts.items()} | own
        if field in known:
            return known[field]
        if not self.size:  # there is nothing to check the name against, and nothing to find
            return "step"
        names = ", ".join(own | self.parts)
        raise UsageError(f"These samples have no {field!r}. They have {names}.")


def _parts(line: JsonObject) -> JsonObject:
    parts = line.get("rewards")
    return parts if isinstance(parts, dict) else {}


def _prompt_id(line: JsonObject) -> int:
    return hash(str((line.get("task"), line.get("row"), line.get("prompt"))))
