"""What a run stores: a resume takes the right thing, and a write replaces only what is ours."""

import shutil
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import tiny
from small_runs import crash, on
from tiny import FIXTURES

import afterword
from afterword import UsageError
from afterword._support import atomic

FROM_FILES = {"data": "prompts.txt", "reward": "mine.py:noise", "steps": 1, "checkpoint_every": 1}


@pytest.fixture
def project(tmp_path, model_folder, monkeypatch):
    """Starts a run in a folder that also holds its model, data and reward."""
    shutil.copytree(model_folder, tmp_path / "project" / "base")
    monkeypatch.chdir(tmp_path / "project")
    Path("prompts.txt").write_text("\n".join(tiny.PROMPTS))
    Path("mine.py").write_text("from tiny import noise")
    return lambda out="run", **settings: tiny.train(out, model="base", **FROM_FILES | settings)


def resume(steps=2, **settings):
    return afterword.train(out="run", resume=True, steps=steps, **settings)


def test_another_base_model_is_refused_under_lora(project):
    project(lora_rank=2)
    tiny.model(seed=1, tie_word_embeddings=True).save_pretrained("base")
    with pytest.raises(UsageError, match=r"not the base model .* frozen weights"):
        resume()


def test_another_tokenizer_is_refused(project):
    project()
    tiny.tokenizer(tiny.LETTERS[::-1]).save_pretrained("base")
    with pytest.raises(UsageError, match="differs in its tokenizer"):
        resume()


def test_a_damaged_checkpoint_is_refused(project):
    project()
    with next(Path("run/checkpoints").glob("*/*.safetensors")).open("r+b") as file:
        file.seek(-(2**16), 2)
        file.write(bytes(2**16))
    with pytest.raises(UsageError, match=r"step-000001 is damaged.*checksum"):
        resume()


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_project_resumes_in_another_place(project, tmp_path, monkeypatch, move):
    project(lora_rank=2)
    monkeypatch.chdir(move(tmp_path / "project", tmp_path / "renamed"))
    if move is shutil.move:
        assert afterword.train(config="run/config.toml", out="again").step == 1
        assert resume().step == 2
    run = project(lora_rank=2, resume=True, steps=3)
    assert run.step == 3 and run.settings["model"] == str(tmp_path / "renamed" / "base")


def test_a_renamed_model_is_recognised_and_another_reward_is_not(project):
    project(lora_rank=2)
    Path("base").rename("other")
    assert resume(model="other", reward_workers=0).step == 2
    Path("mine.py").rename("theirs.py")
    with pytest.raises(UsageError, match="reward was"):
        resume(reward="theirs.py:noise")


@pytest.mark.parametrize(("lost", "steps"), [(30, [1, 3]), (10**6, [3]), (None, [3])])
def test_a_cut_log_does_not_stop_a_resume(project, caplog, lost, steps):
    project(steps=2)
    log = Path("run/metrics.jsonl")
    log.write_bytes(log.read_bytes()[:-lost]) if lost else log.unlink()
    resume(3)
    assert [line["step"] for line in tiny.lines(log)] == steps
    assert "has lost its lines" in caplog.text


def test_a_model_that_is_older_than_its_run_is_warned_of(project, caplog):
    project()
    with pytest.raises(ZeroDivisionError):
        resume(3, callbacks=[on("on_batch", 3, crash)])
    afterword.generate(model="run", prompt="a", max_new_tokens=1)
    assert "from step 1, and the run went on to step 2" in caplog.text
    resume(3)
    caplog.clear()
    afterword.generate(model="run", prompt="a", max_new_tokens=1)
    assert "older" not in caplog.text


@pytest.mark.parametrize(("service", "key"), [("wandb", "id"), ("trackio", "name")])
def test_a_tracker_goes_on_with_its_run(project, monkeypatch, service, key):
    monkeypatch.setitem(sys.modules, service, client := mock.Mock(__name__=service))
    project("first", trackers=service)
    Path("first").rename("run")
    resume()
    first, second = (call.kwargs for call in client.init.call_args_list)
    assert first[key] == second[key] and second["resume"] == "allow"


FLAGS_WIN = [
    ({"algorithm": "grpo"}, {"kl_coef": 0}, {"kl_coef": 0, "kl_estimator": None}),
    ({"algorithm": "ppo"}, {"algorithm": "grpo"}, {"kl_coef": 0.04, "value_lr": None}),
    ({"algorithm": "dr_grpo"}, {"max_new_tokens": 9}, {"norm_len": 9}),
    ({"algorithm": "dr_grpo", "norm_len": 6}, {"max_new_tokens": 9}, {"norm_len": 6}),
    ({"lr": None}, {"lora_rank": 2}, {"lr": "auto", "lora_alpha": 4}),
    ({"lora_rank": 2}, {"algorithm": "klpo", "lora_rank": 0}, {"lora_alpha": None}),
]


@pytest.mark.parametrize(("first", "flags", "expected"), FLAGS_WIN)
def test_flags_win_over_what_a_run_derived(project, first, flags, expected):
    project(checkpoint_every=0, **first)
    settings = afterword.train(config="run/config.toml", out="next", **flags).settings
    assert {name: settings.get(name) for name in expected} == expected


def test_flags_win_over_a_config_of_format_1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version-1", tmp_path / "stored"))
    settings = afterword.train(config="ppo/config.toml", out="next", algorithm="grpo").settings
    assert (settings["advantage"], settings["kl_coef"], settings["lr"]) == ("group", 0.1, 0.01)


def test_a_resume_keeps_given_and_derived_apart(project):
    first = project(algorithm="ppo")
    run = resume(keep_checkpoints=3)
    config = tomllib.loads(Path("run/config.toml").read_text())
    assert run.settings == first.settings | {"steps": 2, "keep_checkpoints": 3}
    assert config["keep_checkpoints"] == 3 and "value_lr" not in config
    assert config["derived"]["value_lr"] == run.settings["value_lr"]


def test_links_are_replaced_and_what_they_lead_to_is_not(project):
    project(lora_rank=2, keep_checkpoints=1)
    for name in ("model", "adapter", "checkpoints/step-000001", "checkpoints"):
        Path("run", name).symlink_to(Path("run", name).rename(Path(name).name).resolve())
    files = [*Path().glob("[ams]*/*.safetensors")]
    before = [file.read_bytes() for file in files]
    resume()
    assert len(files) == 3 and [file.read_bytes() for file in files] == before
    assert Path("run/model/model.safetensors").read_bytes() not in before
    assert [path.name for path in Path("checkpoints").iterdir()] == ["step-000002"]

    Path("checkpoints").rename("unmounted")
    with pytest.raises(UsageError, match=r"checkpoints links to .* missing"):
        resume(3)


def test_the_users_files_in_a_run_are_kept(project):
    project(keep_checkpoints=1)
    names = ["model/card.md", ".notes.partial", "checkpoints/step-000001/model.gguf"]
    for name in names:
        Path("run", name).write_text("mine")
    resume()
    assert [Path("run", name).read_text() for name in names] == ["mine"] * 3


def test_a_folder_with_someone_elses_partial_file_is_not_empty(tmp_path):
    (tmp_path / ".film.partial").write_text("mine")
    with pytest.raises(UsageError, match="not an empty folder"):
        tiny.train(tmp_path)


def test_a_file_never_replaces_a_folder(tmp_path):
    (tmp_path / "folder" / "inner").mkdir(parents=True)
    with pytest.raises(UsageError, match="a folder has that name"):
        atomic.write_text(tmp_path / "folder", "text")
    assert [path.name for path in tmp_path.rglob("*")] == ["folder", "inner"]
