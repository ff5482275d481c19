"""Rows with named columns, from a file, the Hub or Python."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from afterword.data.files import READERS, read_file
from afterword.errors import UsageError, suggestion

MAX_NESTING = 64

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?(@(?P<split>.+))?")


@dataclass
class Table:
    name: str
    rows: list[dict[str, Any]]

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def find(self, column: int | str) -> str | None:
        """A column by its name, in any case, or by its position from 0."""
        if column in self.columns:
            return str(column)
        if str(column).isdecimal():
            return self.columns[int(column)] if int(column) < len(self.columns) else None
        wanted = str(column).lower()
        return next((name for name in self.columns if name.lower() == wanted), None)

    def require(self, column: int | str, setting: str) -> str:
        if (name := self.find(column)) is None:
            raise UsageError(
                f"{self.name} has no column {column!r}. Give --{setting.replace('_', '-')} a name, "
                f"or a position from 0. {suggestion(str(column), self.columns)}"
            )
        return name

    def where(self, index: int) -> str:
        return f"Row {index + 1} of {self.name}"

    def digest(self) -> str:
        """Changes when any row does, and not when the file is merely moved or saved again."""
        digest = hashlib.sha256()
        for row in self.rows:
            digest.update(json.dumps(row, default=_stable).encode())
        return digest.hexdigest()


def read_table(source: Any, header: bool | None = None, role: str = "data") -> Table:
    name = source if isinstance(source, str) else role
    if isinstance(source, str):
        source = _open(source, header, role)
    elif hasattr(source, "iterrows"):  # a pandas DataFrame
        source = source.to_dict("records")
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise UsageError(f"{role} must be a path, a list of rows, or one split of a data set.")
    table = Table(name, [])
    spellings: dict[str, str] = {}
    for index, row in enumerate(source):
        if isinstance(row, str | list):
            row = {"prompt": row}
        if not isinstance(row, Mapping):
            raise UsageError(f"{table.where(index)} is {row!r:.40}; it must be an object or text.")
        if _too_deep(row):
            raise UsageError(f"{table.where(index)} nests deeper than the limit, {MAX_NESTING}.")
        table.rows.append(_respelled(row, spellings))
    if not table.rows:
        raise UsageError(f"{name} has no rows.")
    return table


def _open(name: str, header: bool | None, role: str) -> Any:
    path = Path(name).expanduser()
    if path.is_file():
        return read_file(path, header)
    hub = _HUB_NAME.fullmatch(name)
    if not path.is_dir() and (not hub or path.suffix.lower() in (*READERS, ".gz")):
        raise UsageError(f"The {role} file {name} does not exist.")
    import datasets  # slow to import

    try:
        if (path / "state.json").exists():
            return datasets.load_from_disk(str(path))
        if path.is_dir() or not hub:
            return datasets.load_dataset(str(path), split="train")
        return datasets.load_dataset(hub["name"], hub["config"], split=hub["split"] or "train")
    except Exception as error:  # the Hub's client has errors of many kinds
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"{name} is neither a file nor a data set that loads. ({reason})"
        ) from error


def _respelled(row: Mapping[Any, Any], spellings: dict[str, str]) -> dict[str, Any]:
    """Keys that differ from row to row only in case or spaces are one column."""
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
