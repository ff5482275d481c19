"""Tables as people save them: read as they were meant, or refused with the cause."""

import csv
import json
from pathlib import Path

import datasets
import pandas
import pytest
import tiny

from afterword import UsageError
from afterword.data.prompts import with_prompts
from afterword.data.table import read_table
from afterword.settings.data import DataSettings


@pytest.fixture
def data(cli):
    """Write files, then run `afterword data` on the first part of the first one's path."""

    def run(files, *flags, source=None):
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        status, out, err = cli("data", source or Path(next(iter(files))).parts[0], *flags)
        assert status in (0, 2)
        run.messages = " ".join(err.split())
        return None if status else [json.loads(line) for line in out.splitlines()]

    return run


def prompts(rows):
    return [row["prompt"] for row in rows]


def parquet(*texts):
    return pandas.DataFrame({"prompt": texts}).to_parquet()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.csv",
            "prompt,answer\n'Tis a fine day,1\nsecond,2\nFeed the dogs',3\n",
            ["'Tis a fine day", "second", "Feed the dogs'"],
        ),
        ("a.csv", "prompt,answer\n'one',1\n'two',2\n", ["'one'", "'two'"]),
        ("a.csv", "prompt\none\ntwo\nthree, four\n", ["one", "two", "three, four"]),
        ("a.csv", "prompt\nHi, you\nBye, you\n", ["Hi, you", "Bye, you"]),
        ("a.csv", "prompt\na;b\nc;d\n", ["a;b", "c;d"]),
        ("a.csv", "prompt\nfirst\ntext\nlast\n", ["first", "text", "last"]),
        ("a.csv", "sep=;\nprompt;answer\na, b;1\n", ["a, b"]),
        ("a.csv", "Question\nprompt,answer\na,1\nb,2\n", ["a", "b"]),
        ("a.csv", "Our prompts, May\n\nprompt,answer\na,1\n", ["a"]),
        ("a.csv", "prompt,answer\na,1\nTotal,7\nb,2\n", ["a", "Total", "b"]),
        ("a.csv", "prompt,answer\na,1\nprompt,answer\nb,2\n", ["a", "b"]),
        ("a.csv", 'prompt,answer\na,1\n\ufeff"Prompt","Answer"\nb,2\n', ["a", "b"]),
        ("a.csv", "prompt,answer\na,1\nanswer,prompt\n2,b\n", ["a", "b"]),
        (
            "a.tsv",
            'prompt\tanswer\n"Tis\t1\nsecond\t2\nten feet 3"\t3\n',
            ['"Tis', "second", 'ten feet 3"'],
        ),
        ("a.txt", 'prompt\tanswer\n"two\nlines"\t1\nb\t\n', ["two\nlines", "b"]),
        ("a.txt", "prompt,answer\na,1\n", ["a"]),
        ("a.json", '{"version": 2, "data": [{"prompt": "a"}, {"prompt": "b"}]}', ["a", "b"]),
        ("a.jsonl", '\ufeff{"prompt": "a"}\n\ufeff{"prompt": "b"}\n', ["a", "b"]),
    ],
)
def test_no_row_is_lost_or_joined(data, name, content, expected):
    assert prompts(data({name: content})) == expected


@pytest.mark.parametrize(
    "content",
    [
        "prompt,answer,\na,007,\nb,,\n",
        "prompt,answer\na,007,\nb,,\n",
        "prompt,answer,\na,007\nb,\n",
        "prompt, answer\na, 007\nb, \n",
    ],
)
def test_spare_separators_and_spaces(data, content):
    rows = data({"a.csv": content})
    assert rows == [{"prompt": "a", "answer": "007"}, {"prompt": "b", "answer": None}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,answer\na,1\nb,2\nc, d,3\n", "line 4, which starts 'c', has 3"),
        ("a.csv", "q,a\nx,1\ny,2\nc, d,3\n", "line 4"),
        ("a.csv", "q;a\nx;1\ny;z;2\n", "line 3"),
        ("a.csv", "prompt,answer\na,1\nb, c,\n", "line 3"),
        ("a.csv", "prompt,answer\na,1\nb\n", "line 3"),
        ("a.csv", "prompt\na,1\nb,2\n", "line 2"),
        ("a.csv", 'prompt,answer\n"a",1\n"b,2\nc,3\n', "Line 3 of a.csv has a quote"),
        ("a.csv", "prompt,Answer,prompt\na,1,b\n", "'prompt' twice"),
        ("a.csv", "prompt,answer\na,1\nb,2\nTotal,3\n", "Line 4 of a.csv looks like a total"),
        ("a.csv", 'prompt,answer\n"say \\"hi\\"",1\n', 'write a " inside it as ""'),
        ("a.csv", "prompt,answer\na,1\nb,2\nTotal,7\n", "Line 4 of a.csv looks like a total"),
        ("a.csv", "prompt,n\na,1\nb,2\nTotal,=SUM(B2:B3)\n", "looks like a total"),
        ("a.txt", "a\t1\nb\t2\nc 3\n", "'c 3' has none"),
        ("a.txt", "prompt\none\ntwo\n", "--header or --no-header"),
        ("a.json", '{"prompt": {"0": "a", "1": "b"}}', 'orient="records"'),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xlsx", "PK", "export the sheet as CSV"),
    ],
)
def test_an_ambiguous_file_is_refused(data, name, content, message):
    assert data({name: content}) is None and message in data.messages


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("What is red?,A colour\nWhat is two?,A number\n", "What is red?"),
        ("apple,fruit\ncarrot,root\n", "apple"),
        ("How are you?,question\nGo away.,order\n", "How are you?"),
        ("Simplify x*x,x^2\n1+1,2\n", "Simplify x*x"),
        ("Tell me a story\nSing\n", "Tell me a story"),
        ("0,1\nfine,1\n", "0"),
    ],
)
def test_a_position_needs_to_know_if_there_is_a_header(data, content, first):
    files, flags = {"a.csv": content}, ("--prompt-column", 0)
    assert data(files, *flags) is None and "--header or --no-header" in data.messages
    both = prompts(data(files, *flags, "--no-header"))
    assert len(both) == 2 and both[0] == first
    assert prompts(data(files, *flags, "--header")) == both[1:]


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("good,1\nbad,0\n", 0),
        ("good,true\nbad,false\n", 0),
        ("sentence,label\ngood,1\nbad,0\n", 0),
        ("prompt,remark\ngood,x\nbad,y\n", 0),
        ("q,a\ngood,x\nbad,y\n", "Q"),
        ("q,a\ngood,x;text\nbad,y\n", "q"),
        ("My data\n\nq,a\ngood,x\nbad,y\n", "q"),
    ],
)
def test_a_header_that_the_file_or_a_name_settles_needs_no_flag(data, content, column):
    assert prompts(data({"a.csv": content}, "--prompt-column", column)) == ["good", "bad"]


def test_a_first_row_with_a_gap_is_not_taken_for_a_title(data):
    files, flags = {"a.csv": "Hello,\nwhy,question\ngo,order\n"}, ("--prompt-column", 0)
    assert data(files, *flags) is None and "--header or --no-header" in data.messages
    assert prompts(data(files, *flags, "--no-header")) == ["Hello", "why", "go"]


def test_reading_leaves_the_csv_module_as_it_was(data):
    limit = csv.field_size_limit()
    assert prompts(data({"a.csv": f"prompt\n{'a' * 2 * limit}\n"})) == ["a" * 2 * limit]
    assert csv.field_size_limit() == limit


def test_a_document_may_be_longer_than_a_row(tmp_path):
    rows = [{"prompt": "a" * 2**20}] * 17
    (tmp_path / "a.json").write_text(json.dumps({"data": rows}))
    assert read_table(str(tmp_path / "a.json")).rows == rows


def test_a_folder_is_read_as_its_files_are(data):
    files = {"d/a.csv": "prompt,answer\na,007\n", "d/b.csv": "Prompt;answer\nNA;\n"}
    rows = data(files | {"d/README.md": "Ours", "d/.hidden/c.csv": "x"})
    assert rows == [{"prompt": "a", "answer": "007"}, {"prompt": "NA", "answer": None}]


def test_train_in_one_name_hides_no_other_file(data):
    files = {f"d/{name}.parquet": parquet(name) for name in ("algebra", "logic", "train_times")}
    assert prompts(data(files)) == ["algebra", "logic", "train_times"]


@pytest.mark.parametrize(
    "pattern", ["d/{}-0000{}-of-00002.parquet", "d/data/{}/{}.parquet", "d/sums_{}{}.parquet"]
)
def test_splits_are_told_by_their_names(data, pattern):
    parts = [(split, shard) for split in ("train", "test") for shard in (0, 1)]
    files = {pattern.format(*part): parquet("{} {}".format(*part)) for part in parts}
    assert prompts(data(files)) == ["train 0", "train 1"]
    assert prompts(data({}, source="d@test")) == ["test 0", "test 1"]
    assert data({}, source="d@validation") is None and "test, train" in data.messages


def test_a_card_lists_the_files(data):
    card = "---\nconfigs:\n- config_name: default\n  data_files: b.csv\n---\n"
    files = {"d/a.csv": "prompt\na\n", "d/b.csv": "prompt\n007\n", "d/README.md": card}
    assert prompts(data(files)) == ["007"]


def test_saved_splits(data):
    splits = {name: datasets.Dataset.from_dict({"prompt": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk("d")
    assert prompts(data({}, source="d") + data({}, source="d@test")) == ["train", "test"]


@pytest.mark.parametrize(
    ("other", "content", "message"),
    [
        ("test.csv", "prompt,answer\nb,2\n", "named for a split, but not a.csv"),
        ("b.csv", "prompt,score\nb,2\n", "has the columns"),
        ("a.jsonl", '{"prompt": "a", "answer": "1"}', "may hold the same rows"),
        ("b.csv", "prompt,answer\nb,2,3\n", "d/b.csv do not all have the fields"),
    ],
)
def test_an_ambiguous_folder_is_refused(data, other, content, message):
    assert data({"d/a.csv": "prompt,answer\na,1\n", f"d/{other}": content}) is None
    assert message in data.messages


def test_a_gap_leaves_whole_numbers_whole():
    frame = pandas.DataFrame(
        {"prompt": ["a", None], "n": [4, None], "x": [0.5, None], "full": [1.0, 2.0]}
    )
    expected = [
        {"prompt": "a", "n": 4, "x": 0.5, "full": 1.0},
        {"prompt": None, "n": None, "x": None, "full": 2.0},
    ]
    nullable = frame.astype({"n": "Int64", "prompt": "string"})
    for source in (frame, nullable, frame.to_dict("records"), datasets.Dataset.from_pandas(frame)):
        assert repr(read_table(source).rows) == repr(expected)


def test_exact_scores_the_number_and_refuses_the_gap(train):
    frame = pandas.DataFrame({"prompt": ["a", "b"], "answer": [4, None]})
    with pytest.raises(UsageError, match="Row 2 of data"):
        train(data=frame, reward="exact")
    four = tiny.tokenizer().convert_tokens_to_ids("4")
    model = tiny.fixed_logits_model([50.0 * (token == four) for token in range(tiny.VOCABULARY)])
    rows = read_table(frame).rows[:1]
    run = train(model=model, data=rows, reward="exact", max_new_tokens=1, steps=1)
    assert run.metrics["reward/mean"] == 1


def test_a_frame_with_a_column_twice_is_refused():
    with pytest.raises(UsageError, match="'prompt' twice"):
        read_table(pandas.DataFrame([["a", "b"]], columns=["prompt", "prompt"]))


def test_a_position_counts_the_files_own_columns():
    settings = DataSettings.parse({"data": [{"q": "a", "gold": "1"}], "prompt_column": 0})
    assert with_prompts(read_table(settings.data), settings).find(1) == "gold"
