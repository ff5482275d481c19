"""One reader for each kind of file. Text stays text: nothing is converted by guesswork."""

import gzip
import re
import zlib
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from afterword.data.readers.delimited import read_delimited, without_repeated_header
from afterword.data.readers.dialect import SAMPLE_LINES, SEPARATORS, split
from afterword.data.readers.header import (
    USUAL_COLUMNS,
    Record,
    has_only_names,
    is_usual_header,
)
from afterword.data.readers.json_rows import read_json
from afterword.data.readers.rows import MAX_ROW_SIZE, Rows
from afterword.errors import UsageError

SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")


def kind_of(path: Path) -> str:
    """Return the extension that gives a file's format, looking past any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, header: bool | None) -> Rows:
    kind = kind_of(path)
    if kind in SPREADSHEETS:
        raise UsageError(f"{path} is a spreadsheet. Open it, and export the sheet as CSV UTF-8.")
    if kind not in READERS:
        raise UsageError(
            f"Cannot tell the format of {path}. Unpack or convert it to one of "
            f"{', '.join(READERS)}, under a name that ends so."
        )
    try:
        return without_repeated_header(READERS[kind](path, header), path)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"Line {line} of {path} is not UTF-8. Save the file as UTF-8 text: from a "
            "spreadsheet, export it as CSV UTF-8."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None


def check_distinct(columns: Sequence[Hashable], name: str | Path) -> None:
    """Refuse a column name that occurs twice."""
    if len(set(columns)) < len(columns):
        raise UsageError(f"{name} has the column {max(columns, key=columns.count)!r} twice.")


def _bytes(path: Path) -> bytes:
    data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return data


def read_text(path: Path) -> str:
    """Read a UTF-8 file, gzipped or not, with its line endings normalised."""
    text = _bytes(path).decode("utf-8-sig")
    if "\0" in text[:2]:  # valid as UTF-8, but with a NUL beside every letter
        raise UsageError(f"{path} is not UTF-8; it may be UTF-16. Save the file as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def _read_lines(path: Path, header: bool | None) -> Rows:
    text = read_text(path)
    # Not `splitlines`, which also breaks at characters that occur inside real sentences.
    lines = [line for line in text.split("\n") if line.strip()]
    tabbed = sum("\t" in line.strip() for line in lines)
    is_all_tabbed = 2 * tabbed > len(lines) and all("\t" in line for line in lines)
    if is_all_tabbed or (header is not False and _has_header(text)):
        return read_delimited(text, path, header, "\t")
    fault = None
    if 2 * tabbed > len(lines):  # as prompts, the lines would hold their own answers
        odd = next(line for line in lines if "\t" not in line)
        fault = (
            f"Most lines of {path} have a tab, as a table's do, but {odd!r:.40} has none. Give "
            "every line all its fields; or, if the tabs belong to the prompts, use JSON Lines."
        )
    if any(len(line) > MAX_ROW_SIZE for line in lines):
        raise UsageError(f"{path} has a line longer than the limit, {MAX_ROW_SIZE} characters.")
    if header is None and lines and lines[0].strip().lower() in USUAL_COLUMNS:
        raise UsageError(
            f"Cannot tell whether the first line of {path}, {lines[0]!r}, names the column or is "
            "a prompt. Give --header or --no-header."
        )
    rows = [line.rstrip() for line in lines[bool(header) :]]
    return Rows(rows, fault=fault, header=Record(1, lines[:1]) if header else None)


def _has_header(text: str) -> bool:
    """Check whether text starts like a table, with several names of which one is usual."""
    for separator in SEPARATORS:
        sample = split(text, separator, None if separator == "\t" else False, SAMPLE_LINES)
        for top in sample.table[:1]:
            is_prose = any(cell.startswith(" ") for cell in top.cells)
            has_names = len(top.filled) > 1 and has_only_names(top)
            if has_names and is_usual_header(top) and not is_prose:
                return True
    return False


def _read_json(path: Path, header: bool | None) -> Rows:
    return Rows(read_json(read_text(path), path))


def _read_parquet(path: Path, header: bool | None) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(_bytes(path))).read()
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a Parquet file: {error}") from None
    check_distinct(table.column_names, path)
    return Rows(table.to_pylist(), is_typed=True)


READERS: dict[str, Callable[[Path, bool | None], Rows]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": lambda path, header: read_delimited(read_text(path), path, header, ","),
    ".tsv": lambda path, header: read_delimited(read_text(path), path, header, "\t"),
    ".txt": _read_lines,
    ".parquet": _read_parquet,
}
