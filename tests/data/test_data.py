import gzip
import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterword import UsageError
from afterword.data.order import Order
from afterword.data.prompts import with_prompts
from afterword.data.table import read_table
from afterword.settings.data import DataSettings

ROWS = [{"prompt": 'Say "hi", now', "answer": "007"}, {"prompt": "# é", "answer": "2024-01-02"}]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Say ""hi"", now",007\n# é,2024-01-02\n'


def read(tmp_path, name, content, **settings):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    parsed = DataSettings.parse({"data": path, **settings})
    return with_prompts(read_table(parsed.data, parsed.header), parsed).rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"data": ROWS})),
        ("a.csv", CSV),
        ("a[1].csv", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n"),
        ("a.csv.gz", gzip.compress(CSV.encode())),
        ("a.csv", "My prompts\n\n" + CSV),
        ("a.csv", "My prompts,\n,\n" + CSV),
        ("a.csv", CSV.replace("\n", "\r\n   \n", 1)),
        ("a.csv", 'Prompt;answer\n"Say ""hi"", now";007\n\n# é;2024-01-02'),
        ("a.tsv", 'prompt\tanswer\nSay "hi", now\t007\n# é\t2024-01-02\n'),
    ],
)
def test_every_form_gives_the_same_rows(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


def test_parquet_and_saved_data_sets(tmp_path):
    data = datasets.Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    for source in (str(tmp_path / "a.parquet"), str(tmp_path / "saved"), data, data.to_pandas()):
        assert read_table(source).rows == ROWS


def test_a_hub_name_carries_its_config_and_split(monkeypatch):
    calls = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *a, **k: calls.append((a, k)) or ROWS)
    assert read_table("owner/set:main@test").rows == ROWS
    assert calls == [(("owner/set", "main"), {"split": "test"})]


def test_plain_text_breaks_at_line_ends_only(tmp_path):
    rows = read(tmp_path, "a.txt", 'one, "two\x85 three\r\n\nfour\u2028five\n')
    assert [row["prompt"] for row in rows] == ['one, "two\x85 three', "four\u2028five"]


def test_a_table_with_no_header_and_stray_quotes(tmp_path):
    rows = read(tmp_path, "a.txt", '"Bad start\t0\nfine\t1\nsay "x\t1\n', prompt_column="0")
    assert [row["prompt"] for row in rows] == ['"Bad start', "fine", 'say "x']


def test_chat_wraps_plain_prompts(tmp_path):
    (row,) = read(
        tmp_path, "a.jsonl", '{"Q": "hi"}', prompt_column="q", chat=True, system_prompt="s"
    )
    assert row["prompt"] == [{"role": "system", "content": "s"}, {"role": "user", "content": "hi"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + "{oops\n", "Line 3 of .*a.jsonl is not JSON"),
        ("a.jsonl", JSONL + '{"answer": 1}', "Row 3 of .*'prompt' is empty"),
        ("a.jsonl", '{"prompt": 5}', "Row 1 of .* must be text"),
        ("a.jsonl", '{"prompt": [{"text": "a"}]}', "'role' and 'content'"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1 .* 'prompt' twice"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "Row 1 .* surrogate"),
        ("a.jsonl", '{"promt": "a"}', "no column 'prompt'.*Did you mean 'promt'"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.jsonl", '{"x": ' + "[" * 70 + "]" * 70 + "}", "Row 1 .* nests deeper"),
        ("a.jsonl", "[" * 100_000, "nests too deeply"),
        ("a.csv", CSV.encode("latin-1"), "Line 3 of .* is not UTF-8"),
        ("a.csv", "prompt,answer\na,1\nb, c,2\nd,3\n", "do not all have the fields"),
        ("a.jsonl.gz", b"plain", "Cannot read"),
        ("a.parquet", b"plain", "not a Parquet file"),
        ("a.xlsx", b"", "is a spreadsheet.*export the sheet as CSV"),
        ("a.zip", b"", "Cannot tell the format.*Unpack or convert"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_names_its_cause(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, name, content)


def test_a_huge_row_is_refused(tmp_path):
    with pytest.raises(UsageError, match="longer than the limit"):
        read(tmp_path, "a.jsonl", json.dumps({"prompt": "a" * 2**24}))


@given(size=st.integers(1, 9), batch=st.integers(1, 12))
def test_each_pass_meets_every_row_once(size, batch):
    order = Order(size, seed=0, shuffle=True)
    seen = [row for start in range(0, 3 * size, batch) for row in order.take(start, batch)]
    assert all(sorted(seen[size * n : size * (n + 1)]) == list(range(size)) for n in range(3))
