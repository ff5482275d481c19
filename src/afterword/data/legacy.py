"""Read rows as earlier releases did, only to recognise the digests in their checkpoints.

An unchanged file may give other rows than it gave them. Do not mend what they misread.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from afterword.data.prompts import with_prompts
from afterword.data.readers.files import kind_of, read_file, read_text
from afterword.data.readers.rows import MAX_ROW_SIZE, Rows
from afterword.data.table import Table, as_table, read_source
from afterword.errors import UsageError
from afterword.settings.data import DataSettings

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?(@(?P<split>.+))?")
_USUAL_COLUMNS = {"prompt", "question", "text", "completion", "messages", "chosen"}


def is_legacy_digest(digest: str, source: Any, settings: DataSettings) -> bool:
    """Check whether an earlier release made `digest` of `source`, as rows or as prompts."""
    tables = (read(source, settings.header) for read in (_former_table, legacy_table))
    return any(_has_digest(table, digest, settings) for table in tables if table is not None)


def _former_table(source: Any, header: bool | None) -> Table | None:
    """Read `source` as the second release did, with any repeated header among its rows."""

    def read(path: Path) -> Rows:
        rows = read_file(path, header)
        return rows._replace(values=rows.former or rows.values)

    return read_source(source, read, "data") if isinstance(source, str) else None


def _has_digest(table: Table, digest: str, settings: DataSettings) -> bool:
    try:
        return digest == table.digest() or digest == with_prompts(table, settings, True).digest()
    except UsageError:  # these rows are no prompts
        return False


def legacy_table(source: Any, header: bool | None) -> Table | None:
    """Read `source` as the first release did; return None if that could not read it."""
    try:
        if isinstance(source, str):
            source = _open(source, header)
        elif hasattr(source, "iterrows"):
            source = source.to_dict("records")
        return as_table("data", source)
    except Exception:  # DuckDB's and datasets' errors, of many kinds
        return None


def _open(name: str, header: bool | None) -> Any:
    path = Path(name).expanduser()
    if not path.is_file():
        import datasets

        if (path / "state.json").exists():
            return datasets.load_from_disk(str(path))
        if path.is_dir() or not (hub := _HUB_NAME.fullmatch(name)):
            return datasets.load_dataset(str(path), split="train")
        return datasets.load_dataset(hub["name"], hub["config"], split=hub["split"] or "train")
    if kind_of(path) in (".csv", ".tsv"):
        return _delimited(read_text(path), header=header)
    if kind_of(path) != ".txt":
        return read_file(path, header).values
    lines = [line.rstrip() for line in read_text(path).split("\n") if line.strip()]
    if all("\t" in line.strip() for line in lines):
        return _delimited(read_text(path), header=header, delim="\t")
    return lines[bool(header) :]


def _delimited(text: str, **given: Any) -> list[dict[str, Any]]:
    import duckdb

    options = {name: value for name, value in given.items() if value is not None}
    options |= {"max_line_size": MAX_ROW_SIZE, "comment": "", "sample_size": -1}
    call = f"FROM read_csv(?, {', '.join(f'{name} = ?' for name in options)}, all_varchar = true)"
    with tempfile.TemporaryDirectory() as scratch, duckdb.connect() as database:
        cleaned = re.sub(r'("[^"]*")|^ +$', r"\1", text, flags=re.MULTILINE)
        (copy := Path(scratch, "table.csv")).write_bytes(cleaned.encode())
        result = database.execute(call, [str(copy), *options.values()])
        names, rows = [column[0] for column in result.description], result.fetchall()
    if "header" not in options and not _is_header(names):
        for index, row in enumerate(rows[:10]):
            if _is_header(row):
                names = [cell or f"column{place}" for place, cell in enumerate(row)]
                rows = rows[index + 1 :]
                break
    filled = (row for row in rows if any(cell and cell.strip() for cell in row))
    return [dict(zip(names, row, strict=True)) for row in filled]


def _is_header(cells: Any) -> bool:
    return any(cell and cell.strip().lower() in _USUAL_COLUMNS for cell in cells)
