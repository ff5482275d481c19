"""Read a table from a file, a folder, the Hub or Python."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from afterword.data.files import READERS, SPREADSHEETS, check_distinct, kind_of, read_file
from afterword.data.folders import read_folder, read_hub
from afterword.data.rows import Rows, restore_gaps
from afterword.errors import UsageError, suggestion

MAX_NESTING = 64

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_PARTS = re.compile(r"(?P<name>.*?)(:(?P<config>[^@/\\]+))?(@(?P<split>[^@/\\]+))?", re.DOTALL)


@dataclass
class Table:
    """Rows with named columns."""

    name: str
    rows: list[dict[str, Any]]
    # Why the header may be a row. Asking for a column by name settles that; a position does not.
    doubt: str | None = field(default=None, kw_only=True)
    # The source's columns, by which positions count, where `rows` have gained or moved some.
    positions: list[str] | None = field(default=None, kw_only=True)

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def find(self, column: int | str) -> str | None:
        """Find a column by its name, in any case, or by its position from 0."""
        if self.doubt and str(column).isdecimal():
            raise UsageError(self.doubt)
        if column in self.columns:
            return str(column)
        if str(column).isdecimal():
            names = self.positions or self.columns
            if int(column) >= len(names):
                return None
            if (column := names[int(column)]) in self.columns:
                return column
        wanted = str(column).strip().lower()
        return next((name for name in self.columns if name.lower() == wanted), None)

    def require(self, column: int | str, setting: str) -> str:
        """Find a column, or raise an error that names the `setting` which chooses it."""
        if (name := self.find(column)) is None:
            raise UsageError(
                f"{self.name} has no column {column!r}. Give --{setting.replace('_', '-')} a name, "
                f"or a position from 0. {suggestion(str(column), self.columns)}"
                + (f" {self.doubt}" if self.doubt else "")
            )
        self.doubt = None
        return name

    def where(self, index: int) -> str:
        """Name a row for an error message."""
        return f"Row {index + 1} of {self.name}"

    def digest(self) -> str:
        """Hash the rows. The hash does not change if the file is merely moved or saved again."""
        digest = hashlib.sha256()
        for row in self.rows:
            digest.update(json.dumps(row, default=_stable).encode())
        return digest.hexdigest()


def read_table(source: Any, header: bool | None = None, role: str = "data") -> Table:
    """Read the rows of a path, a Hub name, or an object from Python."""
    name = source if isinstance(source, str) else role
    found = _open(source, header, role) if isinstance(source, str) else _from_python(source, role)
    table = as_table(name, found.values)
    table.doubt = found.doubt
    if not table.rows:
        raise UsageError(found.doubt or f"{name} has no rows.")
    restore_gaps(table.rows, found.is_typed)
    return table


def as_table(name: str, values: Iterable[Any]) -> Table:
    """Copy each value into a row. Bare text, or a list of messages, is a prompt."""
    table = Table(name, [])
    spellings: dict[str, str] = {}
    for index, row in enumerate(values):
        if isinstance(row, str | list):
            row = {"prompt": row}
        if not isinstance(row, Mapping):
            raise UsageError(f"{table.where(index)} is {row!r:.40}; it must be an object or text.")
        if _too_deep(row):
            raise UsageError(f"{table.where(index)} nests deeper than the limit, {MAX_NESTING}.")
        table.rows.append(_respelled(row, spellings))
    return table


def _from_python(source: Any, role: str) -> Rows:
    if hasattr(source, "iterrows"):  # a pandas DataFrame
        check_distinct(list(source.columns), role)
        return Rows(source.to_dict("records"), is_typed=True)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise UsageError(f"{role} must be a path, a list of rows, or one split of a data set.")
    return Rows(source, is_typed=hasattr(source, "features"))


def _open(name: str, header: bool | None, role: str) -> Rows:
    path = Path(name).expanduser()
    if path.is_file():
        return read_file(path, header)
    if name and path.is_dir():
        return read_folder(path, header, None, None)
    base, config, split = _PARTS.fullmatch(name).group("name", "config", "split")  # type: ignore[union-attr]
    if base and Path(base).expanduser().is_dir():
        return read_folder(Path(base).expanduser(), header, config, split)
    is_file_name = kind_of(path) in (*READERS, *SPREADSHEETS) or path.suffix.lower() == ".gz"
    if is_file_name or not _HUB_NAME.fullmatch(base):
        raise UsageError(f"The {role} file {name} does not exist.")
    return read_hub(base, config, split)


def _respelled(row: Mapping[Any, Any], spellings: dict[str, str]) -> dict[str, Any]:
    """Unify keys that differ from row to row only in case or spaces."""
    keys = [str(key).strip() for key in row]
    names = [spellings.setdefault(key.lower(), key) for key in keys]
    return dict(zip(names if len(set(names)) == len(names) else row, row.values(), strict=True))


def _too_deep(row: Mapping[str, Any]) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        children = (
            x for item in level for x in (item if isinstance(item, list) else item.values())
        )
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def _stable(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
