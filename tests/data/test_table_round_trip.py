"""Random tables come back as they were written, in every format and as spreadsheets save them."""

import csv
import io
import json
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afterword import UsageError
from afterword.data.table import read_table

PIECES = [
    *"\"'\n,;\t|\\# ",
    '""',
    "'Tis",
    "dogs'",
    "007",
    "1.50",
    "NA",
    "null",
    "é",
    "\u2028",
    "a b",
]
CELLS = st.none() | st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join)
NAMES = ["prompt", "answer", "id", "Source text", "q"]
SEPARATORS = {".csv": ",", ".tsv": "\t"}


@st.composite
def tables(draw, first=NAMES):
    """A row of nothing but gaps and spaces is an empty row, which is skipped."""
    others = draw(st.lists(st.sampled_from(NAMES), max_size=3))
    names = draw(st.permutations(list(dict.fromkeys([draw(st.sampled_from(first)), *others]))))
    rows = st.tuples(*[CELLS] * len(names)).filter(lambda row: "".join(filter(None, row)).strip())
    return [
        dict(zip(names, row, strict=True)) for row in draw(st.lists(rows, min_size=1, max_size=6))
    ]


def delimited(rows, separator, header=True, **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, **{"lineterminator": "\n"} | options)
    writer.writerows([list(rows[0])] * header + [list(row.values()) for row in rows])
    return text.getvalue()


def written(rows, kind):
    if kind == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
        return file.getvalue()
    if kind == ".json":
        return json.dumps(rows, indent=1)
    if kind == ".jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return delimited(rows, SEPARATORS[kind])


def read(content, kind, header=None):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table" + kind)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(str(path), header).rows


@pytest.mark.parametrize("kind", [".csv", ".tsv", ".json", ".jsonl", ".parquet"])
@settings(max_examples=150)
@given(rows=tables())
def test_a_well_formed_table_reads_back(kind, rows):
    assert read(written(rows, kind), kind) == rows


@pytest.mark.parametrize("kind", SEPARATORS)
@settings(max_examples=100)
@given(rows=tables().filter(lambda rows: len(rows[0]) > 1))
def test_a_table_with_no_header_reads_back(kind, rows):
    found = read(delimited(rows, SEPARATORS[kind], header=False), kind, header=False)
    assert [list(row.values()) for row in found] == [list(row.values()) for row in rows]


@settings(max_examples=300)
@given(
    rows=tables(first=["prompt"]),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    changes=st.sets(st.sampled_from(["bom", "crlf", "title", "empty", "trailing", "no end"])),
)
def test_as_windows_and_spreadsheets_save_it(rows, separator, quoting, changes):
    end = separator * ("trailing" in changes) + "\n"
    empty = separator * (len(rows[0]) - 1) + end
    text = delimited(rows, separator, quoting=quoting, lineterminator=end)
    if len(rows[0]) == 1 and "trailing" not in changes:  # nothing shows any other separator
        text, empty = delimited(rows, ",", quoting=quoting), "\n"
    text = f"Prompts for May{empty}{empty}" * ("title" in changes) + text
    text += 2 * empty * ("empty" in changes)
    text = text.removesuffix("\n") if "no end" in changes else text
    text = text.replace("\n", "\r\n") if "crlf" in changes else text
    assert read("\ufeff" * ("bom" in changes) + text, ".csv") == rows


@pytest.mark.parametrize("kind", [".json", ".jsonl"])
@given(rows=tables())
def test_json_as_windows_saves_it(kind, rows):
    assert read("\ufeff" + written(rows, kind).replace("\n", "\r\n"), kind) == rows


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@given(rows=tables(), kind=st.sampled_from([".csv", ".tsv", ".json", ".jsonl"]))
def test_utf_16_is_refused_by_name(encoding, rows, kind):
    with pytest.raises(UsageError, match="not UTF-8"):
        read(written(rows, kind).encode(encoding), kind)


@given(numbers=st.lists(st.none() | st.integers(-(2**53), 2**53), min_size=1))
def test_whole_numbers_and_gaps_survive_pandas(numbers):
    rows = [{"prompt": "p", "answer": number} for number in numbers]
    frame = pyarrow.Table.from_pylist(rows).to_pandas()
    for found in (read_table(frame).rows, read(frame.to_parquet(), ".parquet")):
        assert repr(found) == repr(rows)
