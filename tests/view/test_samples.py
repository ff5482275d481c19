"""The index of samples against a plain reading of the log, and `afterword samples`."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from logged_runs import HOSTILE, GamedRun, LoggedRun

from afterword.view import answers
from afterword.view.index import SampleIndex
from afterword.view.logs import Log
from afterword.view.query import Query
from afterword.view.run import ViewedRun


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    return LoggedRun(tmp_path_factory.mktemp("logged") / "run").train(10, eval_every=5).path


def own(line):
    return {name: value for name, value in line.items() if name not in ("place", "columns")}


def found(index, query):
    index.update()
    return [own(line) for line in index.find(query)]


@given(
    step=st.none() | st.integers(0, 11),
    task=st.sampled_from(["", "sums", "tides"]),
    ending=st.sampled_from(["", "eos", "length"]),
    least=st.floats(-1, 1),
    search=st.sampled_from(["", "HARBOUR ship", "twice 3?", "off by", "7 metres", "*", "[a-z]"]),
    sort=st.sampled_from(["reward", "advantage", "length", "tidy"]),
    descending=st.booleans(),
)
def test_queries_equal_a_plain_reading(logged, step, task, ending, least, search, sort, descending):
    def texts(x):
        said = [message["content"] for message in x["prompt"] + x.get("messages", [])]
        return [x["completion"], x["notes"]["verdict"], *said]

    expected = [
        own(x)
        for x in tiny.lines(logged / "samples.jsonl")
        if step in (None, x["step"])
        and task in ("", x["task"])
        and ending in ("", x["finish"])
        and x["advantage"] >= least
        and x["rewards"]["tidy"] != 0.1
        and any(search.lower() in text.lower() for text in texts(x))
    ]
    expected.sort(
        key=lambda x: (x | x["rewards"] | {"length": x["tokens"]})[sort], reverse=descending
    )
    where = f"advantage>={least!r}, rewards/tidy != 0.1"
    query = Query(False, step, task, ending, search, where, sort, descending)
    for only in {None, step}:
        index = SampleIndex(logged / "samples.jsonl", only)
        assert found(index, query) == expected and index.count(query) == len(expected)


@given(steps=st.lists(st.integers(0, 12)).map(sorted), wanted=st.integers(0, 13))
def test_a_step_is_found_by_bisection(tmp_path_factory, steps, wanted):
    path = tmp_path_factory.mktemp("log") / "samples.jsonl"
    lines = [json.dumps({"step": step, "text": "x" * (7 * i % 40)}) for i, step in enumerate(steps)]
    path.write_text("".join(f"{line}\n" for line in lines) + '{"step": 13, "te')
    log = Log(path, wanted)
    assert [x["step"] for _, x in log.read() or []] == [x for x in steps if x == wanted]
    assert log.place(wanted).previous == max((x for x in steps if x < wanted), default=None)
    assert log.last_step() == max(steps, default=None)


def test_the_index_follows_a_log_that_grows_is_cut_back_and_goes(tmp_path):
    run = LoggedRun(tmp_path / "run").train(3)
    path, query = run.path / "samples.jsonl", Query(search="off by one")
    index = SampleIndex(path)

    def expected():
        return [own(x) for x in tiny.lines(path) if x["notes"]["verdict"] == "off by one"]

    assert found(index, query) == expected()
    before, size = expected(), path.stat().st_size
    whole = run.train(1).path.joinpath("samples.jsonl").read_bytes()
    path.write_bytes(whole[: size + 30])
    assert found(index, query) == before and not index.log.damaged
    path.write_bytes(whole)
    assert found(index, query) == expected() != before
    run.resume_from(1)
    run.train(6)  # the log is longer than it was, so its size does not give the resume away
    assert found(index, query) == expected()
    shutil.rmtree(run.path)
    assert found(index, query) == []


def test_the_command(cli, logged):
    def lines(*flags):
        status, out, _ = cli("samples", logged, *flags)
        assert status == 0
        return [json.loads(line) for line in out.splitlines()]

    everything = tiny.lines(logged / "samples.jsonl")
    assert list(map(own, lines())) == list(map(own, everything))
    assert all(x["columns"]["answer"] == 2 * x["row"] for x in lines("--step", 2))
    assert [x["reward"] for x in lines("--worst", 3)] == sorted(x["reward"] for x in everything)[:3]
    assert {x["row"] for x in lines("--search", "LEDGER-7")} == {7}
    gamed = GamedRun("gamed").train(10, eval_every=10).path
    flags = "--held-out", "--sort", "disagreement", "--descending", "--limit", 5
    worst = [json.loads(line) for line in cli("samples", gamed, *flags)[1].splitlines()]
    assert [(x["reward"] >= 1, x["check"]) for x in worst] == [(True, 0)] * 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--where", "rihgt = 0"], "no 'rihgt'. They have step, row, reward"),
        (["--where", "reward is low"], "Cannot read the filter"),
        (["--where", "reward > 1; DROP TABLE samples"], "Cannot read the filter"),
        (["--sort", "disagreement"], "no 'disagreement'"),
        (["--worst", 1, "--sort", "length"], "one or the other"),
        (["--step", "9" * 30], "invalid count"),
        (["--search", "x" * 2000], "at most 1000"),
    ],
)
def test_mistakes(cli, logged, flags, message):
    status, out, err = cli("samples", logged, *flags)
    assert status == 2 and not out and message in err


def test_damaged_lines_are_counted_and_odd_text_is_kept(cli):
    run = LoggedRun("run").train(1)
    odd = {"step": 2, "prompt": None, "completion": f"\0\ud800É{HOSTILE}", "reward": None}
    with Path("run/samples.jsonl").open("ab") as file:
        file.write(b'{"step": 1, \xff\n[]\n' + json.dumps(odd).encode() + b"\n")
    status, out, err = cli("samples", run.path, "--search", "é</script>")
    assert status == 0 and json.loads(out) == odd and "2 lines" in err


@pytest.mark.parametrize(
    "log", sorted(tiny.FIXTURES.glob("*/*/metrics.jsonl")), ids=lambda x: "-".join(x.parts[-3:-1])
)
def test_runs_of_earlier_releases_open(log):
    run = ViewedRun("old", log.parent)
    assert run.overview()["curves"]
    lines = tiny.lines(log.with_name("samples.jsonl"))
    listing = answers.samples(run, Query())
    assert listing["count"] == len(lines)
    for sample in listing["samples"][:1]:
        assert sample["unit"] == "characters" and sample["advantage"] is None
        shown = answers.group(run, False, sample["step"], 0)["samples"][0]
        assert "".join(shown["turns"][0]["parts"]) == lines[0]["completion"]
        assert answers.prompt(run, False, sample["step"], 0)["visits"]


def test_a_comparison_lists_what_one_run_gets_right_and_the_other_wrong(logged, tmp_path):
    other = LoggedRun(tmp_path / "other", seed=1).train(5, eval_every=5).path
    ours, theirs = (
        [x["check"] for x in tiny.lines(y / "eval_samples.jsonl")[-40:]] for y in (logged, other)
    )
    result = answers.comparison(ViewedRun("a", logged), ViewedRun("b", other))
    assert (result["steps"], result["measure"], result["shared"]) == ([10, 5], "check", 40)
    for wins, gap in zip(result["wins"], (1, -1), strict=True):
        rows = [row for row in range(40) if ours[row] - theirs[row] == gap]
        assert rows and [sides[0]["sample"]["row"] for sides in wins["prompts"]] == rows
