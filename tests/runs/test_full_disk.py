"""A full disk is named only when it is one, leaves nothing half written, and gets true advice."""

import errno
import os
import resource
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import small_runs
import tiny

import afterword
from afterword import RunError
from afterword.methods.klpo import store


@contextmanager
def files_limited_to(size):
    """Make this process's longer writes fail, as on a full disk. Python ignores SIGXFSZ."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # or an import could cache half a module
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def leftovers(folder):
    return [x.name for x in Path(folder).rglob(".*") if x.name != ".lock"]


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("429 Quota exceeded"),
        OSError("413: file too large"),
        RuntimeError("The server said: CUDA out of memory"),
        ValueError("no space left in the prompt"),
    ],
)
def test_an_error_that_only_speaks_of_room_is_raised_as_it_is(train, error):
    def fail():
        raise error

    with pytest.raises(type(error)) as raised:
        train(callbacks=[small_runs.on("on_batch", 1, fail)])
    assert raised.value is error


def test_a_run_that_could_save_nothing_says_so(tmp_path):
    with pytest.raises(RunError, match="disk is full") as raised, files_limited_to(30_000):
        tiny.train(tmp_path)
    assert "No step is saved" in str(raised.value) and "checkpoint" not in str(raised.value)
    assert not leftovers(tmp_path)
    assert tiny.train(tmp_path, resume=True).step == 2


def test_a_log_keeps_no_half_line(tmp_path):
    with pytest.raises(RunError, match="disk is full"), files_limited_to(4000):
        tiny.train(tmp_path, steps=9)
    assert len(tiny.lines(tmp_path / "samples.jsonl")) % 12 == 0


def test_collects_advice_finishes_the_store(cli, model_folder, monkeypatch):
    save_file = store.safetensors.torch.save_file

    def failing(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if "000002" in path.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command = ["collect", "--model", model_folder, "--data", "prompts.jsonl", "--out", "store"]
    command += ["--reward", "regex:a", "--max-new-tokens", 2, "--prompts-per-step", 2]
    with monkeypatch.context() as patch:
        patch.setattr(store.safetensors.torch, "save_file", failing)
        status, _, err = cli(*command, "--steps", 3)
    assert status == 1 and "disk is full" in err and "--steps 2" in err and "--resume" not in err
    assert not leftovers("store")
    assert cli(*command, "--steps", 2)[0] == 0 and len(store.Store("store").shards()) == 3


def test_collecting_nothing_is_an_error(tmp_path, model_folder):
    settings = {"model": model_folder, "data": tiny.PROMPTS, "max_new_tokens": 2, "steps": 1}
    with pytest.raises(RunError, match="No completion"):
        afterword.collect(
            out=tmp_path, reward=lambda completions: [None] * len(completions), **settings
        )


@pytest.mark.parametrize(("size", "keeps_earlier"), [(1000, True), (60_000, False)])
def test_saved_samples_are_whole_or_absent(tmp_path, model_folder, size, keeps_earlier):
    file = tmp_path / "samples.jsonl"
    settings = {"model": model_folder, "reward": "regex:a", "max_new_tokens": 1}
    afterword.evaluate(data=["a"], save_samples=file, **settings)
    earlier = file.read_text()
    with pytest.raises(afterword.UsageError, match="Cannot write"), files_limited_to(size):
        afterword.evaluate(data=["a", "b"], samples=200, save_samples=file, **settings)
    assert [x.read_text() for x in tmp_path.iterdir()] == [earlier] * keeps_earlier
