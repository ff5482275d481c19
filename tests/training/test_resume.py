import errno
import json
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import pytest
import small_runs
import tiny
import torch
from small_runs import assert_same_run

import afterword
from afterword import RunError, UsageError
from afterword._support import atomic
from afterword.runs import checkpoints


class At(afterword.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_batch(self, run, trajectories):
        if run.step == self.step:
            self.action()


def crash():
    raise ZeroDivisionError


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return lambda name: (
        folder / name if (folder / name).exists() else small_runs.train(name, folder / name).folder
    )


@pytest.mark.parametrize("name", small_runs.METHODS)
def test_a_broken_run_resumes_bit_for_bit(tmp_path, unbroken, name):
    """Six rows in batches of three: step 2 ends a pass over the data, and step 3 does not."""
    for broken_in, every in ((2, 2), (4, 2), (4, 1)):
        with pytest.raises(ZeroDivisionError):
            small_runs.train(
                name,
                tmp_path,
                resume=True,
                checkpoint_every=every,
                callbacks=[At(broken_in, crash)],
            )
    small_runs.train(name, tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken(name))


def until_killed(name, folder, started):
    torch.set_num_threads(1)
    small_runs.train(name, folder, resume=True, callbacks=[At(1, started.set)])


@pytest.mark.parametrize("name", ["ppo", "klpo", "ilql", "memory"])
def test_sigkill_at_a_random_moment(tmp_path, unbroken, name):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["afterword.methods.train", "torch.distributed.checkpoint"])
    process = context.Process(
        target=until_killed, args=(name, tmp_path, started := context.Event())
    )
    process.start()
    assert started.wait(120)
    time.sleep(random.Random(name).uniform(0, 0.3))
    process.kill()
    process.join()
    small_runs.train(name, tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken(name))


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_exits(tmp_path, unbroken, number, error):
    with pytest.raises(error):
        small_runs.train(
            "grpo",
            tmp_path,
            checkpoint_every=99,
            callbacks=[At(3, lambda: os.kill(os.getpid(), number))],
        )
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000003"]
    small_runs.train("grpo", tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken("grpo"))


def test_a_full_disk_leaves_the_one_old_checkpoint(tmp_path, unbroken, monkeypatch):
    write = checkpoints.write_tensors

    def failing(tensors, folder, processes):
        write(tensors, folder, processes)
        if "000002" in folder.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(RunError, match="disk is full"):
        patch.setattr(checkpoints, "write_tensors", failing)
        small_runs.train("grpo", tmp_path, keep_checkpoints=1)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000001"]
    assert len(small_runs.train("grpo", tmp_path, resume=True).watch.batches) == 3
    assert_same_run(tmp_path, unbroken("grpo"))


def test_running_out_of_memory_names_the_cure(train):
    with pytest.raises(RunError, match="a lower max_batch_tokens"):
        train(callbacks=[At(1, lambda: torch.empty(2**60, dtype=torch.uint8))])


def test_a_reward_that_raises_loses_no_step(tmp_path):
    def reward(completions, trainer_state):
        return [1 / (2 - trainer_state.global_step)] * len(completions)

    with pytest.raises(UsageError, match="ZeroDivisionError"):
        small_runs.train("grpo", tmp_path, reward=reward, checkpoint_every=50)
    assert (tmp_path / "checkpoints" / "step-000002").exists()


def test_more_steps_are_allowed_and_other_changes_are_not(tmp_path, unbroken):
    small_runs.train("grpo", tmp_path, steps=2)
    for change, message in [
        ({"lr": 0.1}, "lr was 0.002 and is now 0.1"),
        ({"dual_clip": 2}, "dual_clip was 'none'"),
        ({"data": tiny.PROMPTS[::-1]}, "rows of data have changed"),
        ({"steps": 1}, "2 are done already"),
    ]:
        with pytest.raises(UsageError, match=message):
            small_runs.train("grpo", tmp_path, resume=True, **change)
    assert (
        small_runs.train("grpo", tmp_path, resume=True, precision="auto").settings["precision"]
        == "fp32"
    )
    assert_same_run(tmp_path, unbroken("grpo"))


def test_resume_needs_only_the_folder(cli, model_folder):
    data = ["--data", "prompts.jsonl", "--reward", "regex:a", "--max-new-tokens", 4]
    assert (
        cli("train", "--model", model_folder, *data, "--steps", 1, "--out", "run", "--resume")[0]
        == 0
    )
    assert cli("train", "--out", "run", "--resume", "--steps", 2)[0] == 0
    assert [line["step"] for line in tiny.lines("run/metrics.jsonl")] == [1, 2]
    assert {path.suffix for path in Path("run/checkpoints").rglob("*.*")} == {
        ".jinja",
        ".json",
        ".safetensors",
    }

    state = Path("run/checkpoints/step-000002/state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    status, _, err = cli("train", "--out", "run", "--resume")
    assert status == 2 and "format 99" in err and "Upgrade" in err


def test_two_runs_never_share_a_folder(tmp_path):
    with atomic.locked(tmp_path), pytest.raises(UsageError, match="Another run is using"):
        small_runs.train("grpo", tmp_path, resume=True)
