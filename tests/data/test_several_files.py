"""Several files as one table, and resuming a run on the files that it began with."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import small_runs
import tiny

import afterword
from afterword import UsageError
from afterword.data.table import Table


def write(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


@pytest.fixture
def files(cli):
    Path("b.csv").write_text("Prompt,note\ncd,x\n")
    return [write("a.jsonl", [{"prompt": "ab", "id": 1}]), "b.csv"]


@pytest.mark.parametrize(
    "words",
    [
        "--data a.jsonl --data b.csv",
        "--data a.jsonl b.csv",
        "a.jsonl b.csv",
        "a.jsonl --data b.csv",
    ],
)
def test_every_file_on_the_command_line_is_read(cli, files, words):
    rows = list(map(json.loads, cli("data", *words.split())[1].splitlines()))
    assert rows == [
        {"prompt": "ab", "id": 1, "note": None},
        {"prompt": "cd", "id": None, "note": "x"},
    ]


def test_a_list_in_python_is_files_or_prompts(files, model_folder):
    def prompts(data):
        lines = afterword.generate(model=model_folder, data=data, max_new_tokens=1)
        return [line["prompt"] for line in lines]

    assert prompts(files) == prompts(tuple(map(Path, files))) == ["ab", "cd"]
    assert prompts(["3/4", "Sum up a.txt"]) == ["3/4", "Sum up a.txt"]
    for mistyped in (["a.jsonl", "b csv"], ["c.jsonl", "d.jsonl"]):
        with pytest.raises(UsageError, match="does not exist"):
            prompts(mistyped)


def test_a_row_is_named_by_its_own_file(cli, files):
    pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
    pairs = write("p.jsonl", [pair]), write("q.jsonl", [pair, pair | {"chosen": "c"}])
    assert "row 2 of q.jsonl" in " ".join(cli("data", *pairs)[2].split())
    assert "Row 1 of c.jsonl" in cli("data", *files, write("c.jsonl", [{"prompt": ""}]))[2]
    status, _, err = cli("data", "a.jsonl", "p.jsonl")
    assert status == 2 and "give them the same columns" in " ".join(err.split())


def test_files_from_a_config_are_stored_moved_and_resumed(cli, model_folder, tmp_path):
    Path("old").mkdir()
    names = [write("old/a.jsonl", ["ab"]), write("old/b.jsonl", ["cd"])]
    Path("c.toml").write_text(f"data = {names}\neval_data = {names}\nreward = 'regex:a'\n")
    given = {"data": None, "reward": None, "steps": 1, "checkpoint_every": 1}
    run = tiny.train("old/run", model=model_folder, config="c.toml", **given)
    assert {x.prompt for x in run.watch.batches[0]} == {"ab", "cd"}
    shutil.move("old", "new")
    afterword.train(out="new/run", resume=True, steps=2)
    stored = tomllib.loads(Path("new/run/config.toml").read_text())
    moved = [str(tmp_path.resolve() / "new" / name) for name in ("a.jsonl", "b.jsonl")]
    assert stored["data"] == stored["eval_data"] == moved
    write("new/b.jsonl", ["ce"])
    with pytest.raises(UsageError, match="have changed"):
        afterword.train(out="new/run", resume=True, steps=3)


def test_a_stage_of_memory_takes_several_files(cli, model_folder):
    names = [write("a.jsonl", tiny.EPISODES[:2]), write("b.jsonl", tiny.EPISODES[2:4])]
    stages = [{"method": "supervised", "data": names}]
    given = {"data": None, "reward": "regex:a", "group_size": None, "checkpoint_every": 1}
    tiny.train("run", model=model_folder, memory=True, stages=stages, steps=1, **given)
    assert afterword.train(out="run", resume=True, steps=2).step == 2


@pytest.mark.parametrize("name", ["dapo-lora", "dpo"])
def test_a_run_resumes_on_a_file_that_it_read_less_exactly(cli, name):
    """Its checkpoint has the digest of every line, with the repeated header and the total."""
    lines = ["prompt,chosen,rejected", "a,b,c", "prompt,chosen,rejected", "d,e,f", "Total,1,2"]
    Path("a.csv").write_text("\n".join(lines[:2]))
    given = {"data": "a.csv", "eval_data": None, "eval_every": None}
    small_runs.train(name, "run", steps=1, **given)
    Path("a.csv").write_text("\n".join(lines))
    rows = [dict(zip(lines[0].split(","), line.split(","), strict=True)) for line in lines[1:]]
    state = json.loads((path := Path("run/checkpoints/step-000001/state.json")).read_text())
    path.write_text(json.dumps(state | {"digests": {"data": Table("a", rows).digest()}}))
    run = small_runs.train(name, "run", steps=2, resume=True, **given)
    assert {x.row for x in run.watch.batches[0]} == {0, 1, 2}
