"""One reader for each kind of file. Text stays text: nothing is converted by guesswork."""

import glob
import gzip
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from afterword.errors import UsageError

log = logging.getLogger(__name__)

MAX_ROW_SIZE = 2**24  # characters; millions of tokens
_BETWEEN_VALUES = re.compile(r"\s*")


def read_file(path: Path, header: bool | None) -> list[Any]:
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind not in READERS:
        raise UsageError(f"Cannot tell the format of {path}. End its name in {', '.join(READERS)}.")
    try:
        return READERS[kind](path, header)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None


def _bytes(path: Path) -> bytes:
    return gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()


def _text(path: Path) -> str:
    return _bytes(path).decode("utf-8-sig")


def _read_json(path: Path, header: bool | None) -> list[Any]:
    values = list(_json_values(path))
    if len(values) != 1:
        return values
    (whole,) = values
    if isinstance(whole, dict) and list(whole) in (["data"], ["rows"]):
        (whole,) = whole.values()
    return whole if isinstance(whole, list) else [whole]


def _json_values(path: Path) -> Iterator[Any]:
    """Values one after another: JSON Lines, indented records, or a single document."""
    text, end = _text(path), 0
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    while (start := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
            if end - start > MAX_ROW_SIZE and not isinstance(value, list):
                raise ValueError(f"it is longer than the limit, {MAX_ROW_SIZE} characters")
        except json.JSONDecodeError as error:
            raise UsageError(f"Line {error.lineno} of {path} is not JSON: {error.msg}.") from None
        except (ValueError, RecursionError) as error:
            reason = "it nests too deeply" if isinstance(error, RecursionError) else error
            line = text.count("\n", 0, start) + 1
            raise UsageError(f"Cannot read line {line} of {path}: {reason}.") from None
        yield value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"it has the key {max(keys, key=keys.count)!r} twice")
    return value


def _read_lines(path: Path, header: bool | None) -> list[Any]:
    # Not `splitlines`, which also breaks at characters that occur inside real sentences.
    lines = [line for line in re.split(r"\r\n?|\n", _text(path)) if line.strip()]
    if lines and all("\t" in line.strip() for line in lines):
        return _read_delimited(path, header, delim="\t")
    if any(len(line) > MAX_ROW_SIZE for line in lines):
        raise UsageError(f"{path} has a line longer than the limit, {MAX_ROW_SIZE} characters.")
    return lines[1:] if header else lines


def _read_delimited(path: Path, header: bool | None, **dialect: Any) -> list[Any]:
    import duckdb

    _text(path)  # names the line of a byte that is not UTF-8
    options = {"comment": "", "sample_size": -1, "max_line_size": MAX_ROW_SIZE, **dialect}
    if header is not None:
        options["header"] = header
    call = f"(?, {', '.join(f'{name} = ?' for name in options)}"
    arguments = [glob.escape(str(path.resolve())), *options.values()]
    try:
        with duckdb.connect() as database:
            sniffed = database.execute(f"SELECT SkipRows FROM sniff_csv{call})", arguments)
            skipped = sniffed.fetchall()[0][0]
            result = database.execute(f"FROM read_csv{call}, all_varchar = true)", arguments)
            names, rows = [column[0] for column in result.description], result.fetchall()
    except duckdb.Error as error:
        raise UsageError(f"Cannot read {path} as a table. {str(error).splitlines()[0]}") from None
    if len(names) == 1 and re.fullmatch(r"\w+([,;\t]\w+)+", names[0]):
        raise UsageError(
            f"The rows of {path} do not all have the fields of its header, {names[0]!r}. "
            "Put quotes around text that holds the separator or a line break."
        )
    if skipped:
        log.warning(
            "%s: the table starts after line %d; what is above it is left out.", path, skipped
        )
    filled = (row for row in rows if any(cell and cell.strip() for cell in row))
    return [dict(zip(names, row, strict=True)) for row in filled]


def _read_parquet(path: Path, header: bool | None) -> list[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_table(pyarrow.BufferReader(_bytes(path))).to_pylist()
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a Parquet file: {error}") from None


READERS: dict[str, Callable[[Path, bool | None], list[Any]]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".txt": _read_lines,
    ".parquet": _read_parquet,
}
