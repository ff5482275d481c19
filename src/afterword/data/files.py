"""One reader for each kind of file. Text stays text: nothing is converted by guesswork."""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from afterword.data.delimited import read_delimited
from afterword.errors import UsageError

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
    return re.sub(r"\r\n?", "\n", _bytes(path).decode("utf-8-sig"))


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
    lines = [line.rstrip() for line in _text(path).split("\n") if line.strip()]
    if lines and all("\t" in line.strip() for line in lines):
        return _read_delimited(path, header, "\t")
    if any(len(line) > MAX_ROW_SIZE for line in lines):
        raise UsageError(f"{path} has a line longer than the limit, {MAX_ROW_SIZE} characters.")
    return lines[1:] if header else lines


def _read_delimited(path: Path, header: bool | None, separator: str | None = None) -> list[Any]:
    options = {"header": header, "delim": separator, "max_line_size": MAX_ROW_SIZE}
    return read_delimited(_text(path), path, **options)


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
