"""Read a table from a file, a folder, the Hub or Python."""

import hashlib
import json
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from afterword._support.json_types import JsonObject, JsonValue
from afterword.data.pictures import read_pictures, undecoded
from afterword.data.readers.files import READERS, SPREADSHEETS, check_distinct, kind_of, read_file
from afterword.data.readers.folders import FileReader, read_folder, read_hub
from afterword.data.readers.rows import Rows, restore_gaps
from afterword.errors import UsageError, suggestion
from afterword.settings.data import DataSettings
from afterword.settings.sources import HUB_NAME, Files, split_name

MAX_NESTING = 64

# The columns that say what is trained on, which all the files of one table must agree in.
_DECIDING_COLUMNS = frozenset(
    {"prompt", "instruction", "question", "text", "completion", "output", "response"}
    | {"messages", "conversations", "conversation", "input_ids", "chosen", "rejected"}
    | {"interactions"}
)


@dataclass
class Table:
    """Rows with named columns."""

    name: str
    rows: list[JsonObject]
    # Why the header may be a row. Asking for a column by name settles that; a position does not.
    doubt: str | None = field(default=None, kw_only=True)
    # The source's columns, by which positions count, where `rows` have gained or moved some.
    positions: list[str] | None = field(default=None, kw_only=True)
    # The name and the number of rows of each source, where several were joined.
    parts: list[tuple[str, int]] = field(default_factory=list, kw_only=True)
    has_pictures: bool = field(default=False, kw_only=True)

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
            column = names[int(column)]
            if column in self.columns:
                return column
        wanted = str(column).strip().lower()
        return next((name for name in self.columns if name.lower() == wanted), None)

    def require(self, column: int | str, setting: str) -> str:
        """Find a column, or raise an error that names the `setting` which chooses it."""
        name = self.find(column)
        if name is None:
            raise UsageError(
                f"{self.name} has no column {column!r}. Give --{setting.replace('_', '-')} a name, "
                f"or a position from 0. {suggestion(str(column), self.columns)}"
                + (f" {self.doubt}" if self.doubt else "")
            )
        self.doubt = None
        return name

    def where(self, index: int) -> str:
        """Name a row for an error message."""
        name, number = self.place(index)
        return f"Row {number} of {name}"

    def place(self, index: int) -> tuple[str, int]:
        """Return the source that a row came from, and its number there, from 1."""
        for name, size in self.parts:
            if index < size:
                return name, index + 1
            index -= size
        return self.name, index + 1

    def digest(self) -> str:
        """Hash the rows. The hash does not change if the file is merely moved or saved again."""
        digest = hashlib.sha256()
        for row in self.rows:
            digest.update(json.dumps(row, default=_stable).encode())
        return digest.hexdigest()


def read_data(source: object, role: str, settings: DataSettings) -> Table:
    """Read the table of a run's `data` or `eval_data`."""
    return read_table(source, settings.header, role, settings.is_resumed)


def read_table(
    source: object, header: bool | None = None, role: str = "data", is_resumed: bool = False
) -> Table:
    """Read the rows of a path or a Hub name, of several, or of an object from Python.

    With `is_resumed`, a fault that the run began with is not refused.
    """

    def read(path: Path) -> Rows:
        rows = read_file(path, header)
        if rows.fault and not is_resumed:
            raise UsageError(rows.fault)
        return rows

    if isinstance(source, Files):
        return _joined([read_source(name, read, role) for name in source])
    return read_source(source, read, role)


def read_source(source: object, read: FileReader, role: str) -> Table:
    """Read one source as a table. `read` gives the rows of each of its files."""
    name = source if isinstance(source, str) else role
    found = open_source(source, read, role)
    table = as_table(name, undecoded(found.values) if found.is_typed else found.values)
    table.doubt = found.doubt
    if not table.rows:
        raise UsageError(found.doubt or f"{name} has no rows.")
    restore_gaps(table.rows, found.is_typed)
    read_pictures(table, _folder_of(source))
    return table


def _folder_of(source: object) -> Path:
    """Return the folder at which the paths in a source's rows start."""
    names = (source, split_name(source)[0]) if isinstance(source, str) else ()
    for path in (Path(name).expanduser() for name in names if name):
        if path.exists():
            return path if path.is_dir() else path.parent
    return Path()


def _joined(tables: list[Table]) -> Table:
    """Concatenate tables of one kind. A column that only some have is None in the others."""
    first = tables[0]
    for table in tables[1:]:
        ours, theirs = ({name.lower() for name in x.columns} for x in (first, table))
        if ours.isdisjoint(theirs) or (ours ^ theirs) & _DECIDING_COLUMNS:
            raise UsageError(
                f"{first.name} has the columns {first.columns!r:.200}, and {table.name} has "
                f"{table.columns!r:.200}. To read them together, give them the same columns. "
                f"{first.doubt or table.doubt or ''}".strip()
            )
    rows = (row for table in tables for row in table.rows)
    whole = as_table(" + ".join(table.name for table in tables), rows)
    whole.rows = [dict.fromkeys(whole.columns) | row for row in whole.rows]
    whole.parts = [(table.name, len(table.rows)) for table in tables]
    whole.has_pictures = any(table.has_pictures for table in tables)
    whole.doubt = next((table.doubt for table in tables if table.doubt), None)
    return whole


def as_table(name: str, values: Iterable[object]) -> Table:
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


def open_source(source: object, read: FileReader, role: str) -> Rows:
    """Return a source's values as its reader gives them."""
    return _open(source, read, role) if isinstance(source, str) else _from_python(source, role)


def _from_python(source: object, role: str) -> Rows:
    pandas = sys.modules.get("pandas")  # a frame exists only once it is imported
    if pandas and isinstance(source, pandas.DataFrame):
        check_distinct(list(source.columns), role)
        return Rows(source.to_dict("records"), is_typed=True)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise UsageError(f"{role} must be a path, a list of rows, or one split of a data set.")
    return Rows(source, is_typed=hasattr(source, "features"))


def _open(name: str, read: FileReader, role: str) -> Rows:
    path = Path(name).expanduser()
    if path.is_file():
        return read(path)
    if name and path.is_dir():
        return read_folder(path, read, None, None)
    base, config, split = split_name(name)
    if base and Path(base).expanduser().is_dir():
        return read_folder(Path(base).expanduser(), read, config, split)
    is_file_name = kind_of(path) in (*READERS, *SPREADSHEETS) or path.suffix.lower() == ".gz"
    if is_file_name or not HUB_NAME.fullmatch(base):
        raise UsageError(f"The {role} file {name} does not exist.")
    return read_hub(base, config, split)


def _respelled(row: Mapping[JsonValue, JsonValue], spellings: dict[str, str]) -> JsonObject:
    """Unify keys that differ from row to row only in case or spaces."""
    keys = [str(key).strip() for key in row]
    names = [spellings.setdefault(key.lower(), key) for key in keys]
    return dict(zip(names if len(set(names)) == len(names) else row, row.values(), strict=True))


def _too_deep(row: Mapping[str, JsonValue]) -> bool:
    level: list[JsonValue] = [row]
    for _ in range(MAX_NESTING):
        children = (
            x for item in level for x in (item if isinstance(item, list) else item.values())
        )
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def _stable(value: object) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
