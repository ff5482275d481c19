"""Whatever ends a run saves its last finished step, and a resume is then an unbroken run."""

import errno
import io
import math
import multiprocessing
import os
import random
import signal
import sys
from pathlib import Path

import pytest
import small_runs
import tiny
import torch
from small_runs import assert_same_run, crash, on

import afterword
from afterword import RunError, UsageError

SMALL = {"steps": 3, "checkpoint_every": 0, "max_new_tokens": 3}


def train(name, out, **settings):
    return small_runs.train(name, out, **SMALL | settings)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    root = tmp_path_factory.mktemp("unbroken")
    return lambda name: root / name if (root / name).exists() else train(name, root / name).folder


def saved(folder):
    return [int(path.name[5:]) for path in sorted(folder.glob("checkpoints/*"))]


@pytest.mark.parametrize(
    ("name", "event", "call", "step"),
    [
        ("grpo", "on_batch", 1, 1),
        ("grpo", "on_gradient", 2, 1),  # one of its two updates has been applied
        ("grpo", "on_update", 1, 2),
        ("klpo", "on_gradient", 1, 1),  # the replay buffer has taken the new batch
        ("klpo", "on_gradient", 3, 1),
        ("dapo-lora", "on_evaluation", 1, 2),
        ("memory", "on_gradient", 2, 1),
        ("memory", "on_step", 1, 2),
    ],
)
def test_a_callback_that_raises(tmp_path, unbroken, caplog, name, event, call, step):
    with pytest.raises(ZeroDivisionError):
        train(name, tmp_path, callbacks=[on(event, 2, crash, call)])
    assert saved(tmp_path) == [step]
    assert "on purpose" in caplog.text and f"Step {step} is saved" in caplog.text
    train(name, tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken(name))


def test_half_a_step_is_never_saved(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("afterword.training.snapshot.MOST_BYTES", 0)
    with pytest.raises(ZeroDivisionError):
        train("grpo", tmp_path, callbacks=[on("on_gradient", 2, crash, call=2)])
    assert saved(tmp_path) == [] and "Step 1 is not saved" in caplog.text


@pytest.mark.parametrize("step", [2, 3])
def test_an_evaluation_that_fails_is_made_on_resume(tmp_path, step):
    broken = [step]

    def reward(prompts, completions, trainer_state):
        if prompts[0] == "ba" and trainer_state.global_step in broken:
            crash()
        return [random.random() for _ in completions]

    with pytest.raises(UsageError, match="on purpose"):
        train("dapo-lora", run := tmp_path / "run", reward=reward)
    assert saved(run) == [step] and (run / "model").exists() == (step == 3)
    assert len(tiny.lines(run / "metrics.jsonl")) == step
    broken.clear()
    train("dapo-lora", run, reward=reward, resume=True, quiet=False)
    assert_same_run(run, train("dapo-lora", tmp_path / "whole", reward=reward).folder)


def test_exit_keeps_a_callbacks_status_and_is_an_error_elsewhere(tmp_path):
    with pytest.raises(SystemExit) as exit:
        train("grpo", tmp_path / "a", callbacks=[on("on_step", 1, sys.exit)])
    assert exit.value.code is None and saved(tmp_path / "a") == [1]

    calls = iter([lambda: None, sys.exit])

    def advantages(rewards):
        next(calls)()
        return rewards

    with pytest.raises((RunError, UsageError), match="SystemExit"):
        tiny.train(tmp_path / "b", advantage_function=advantages)
    assert saved(tmp_path / "b") == [1]


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGXCPU"])
def test_a_signal_that_would_kill(tmp_path, caplog, name):
    number = getattr(signal, name)

    def send():
        assert callable(signal.getsignal(number))  # or this would end the tests
        signal.raise_signal(number)

    earlier = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            train("grpo", tmp_path, callbacks=[on("on_batch", 1, send)])
        assert signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, earlier)
    assert saved(tmp_path) == [1] and name in caplog.text


@pytest.mark.parametrize("code", [errno.EIO, errno.EPIPE])
def test_a_terminal_that_is_gone_costs_no_step(tmp_path, monkeypatch, code):
    class Gone(io.StringIO):
        def write(self, text):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr("sys.stderr", Gone())
    monkeypatch.setattr("afterword._support.terminal.console._thread_locals.buffer", [])
    assert tiny.train(tmp_path, quiet=False).step == 2


def test_nohup_still_holds(tmp_path):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    hang_up = on("on_batch", 1, lambda: signal.raise_signal(signal.SIGHUP))
    try:
        assert tiny.train(tmp_path, callbacks=[hang_up]).step == 2
    finally:
        signal.signal(signal.SIGHUP, earlier)


def test_a_second_ctrl_c_gives_up_only_the_step_under_way(tmp_path):
    twice = on("on_batch", 2, lambda: [signal.raise_signal(signal.SIGINT) for _ in "12"])
    with pytest.raises(KeyboardInterrupt):
        train("grpo", tmp_path, callbacks=[twice])
    assert saved(tmp_path) == [1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_be_terminated(tmp_path):
    statuses = []

    def fork():
        child = multiprocessing.get_context("fork").Process(target=signal.pause)
        child.start()
        child.terminate()
        child.join(5)
        statuses.append(child.exitcode)
        child.kill()

    tiny.train(tmp_path, steps=1, callbacks=[on("on_batch", 1, fork)])
    assert statuses == [-signal.SIGTERM]


def test_a_changed_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("elsewhere").mkdir()
    leave = on("on_batch", 1, lambda: os.chdir("elsewhere"))
    tiny.train("run", checkpoint_every=2, callbacks=[leave])
    assert saved(tmp_path / "run") == [2] and not any(tmp_path.glob("elsewhere/*"))


def none_from_step_3(completions, trainer_state):
    return tiny.noise(completions) if trainer_state.global_step < 2 else [None] * len(completions)


class Dying:
    is_dead = False

    def reset(self):
        if self.is_dead:
            raise ConnectionError("the sandbox is gone")

    def step(self, action):
        return "", len(action), True


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"reward": none_from_step_3}, "none_from_step_3 returned None"),
        ({"reward": None, "env": Dying}, "the sandbox is gone"),
    ],
)
def test_a_run_with_nothing_scored_stops(tmp_path, monkeypatch, settings, cause):
    die = on("on_step", 2, lambda: monkeypatch.setattr(Dying, "is_dead", True))
    with pytest.raises(RunError, match=f"5 steps in a row.*{cause}"):
        tiny.train(tmp_path, steps=14, max_new_tokens=2, callbacks=[die], **settings)
    assert saved(tmp_path) == [7]


def test_abstentions_are_counted_and_uneven_ones_warned_of(train_two, caplog):
    run = train_two(lambda completions: [1, None, 1, 1] * 3)
    assert run.metrics["reward/second/abstained"] == 3 / 12
    assert run.metrics["reward/noise/abstained"] == 0
    assert caplog.text.count("The reward second abstained") == 1


def test_abstaining_on_a_whole_group_harms_nobody(train_two, caplog):
    run = train_two(lambda completions: [None] * 4 + [1] * 8)
    assert run.metrics["reward/second/abstained"] == 4 / 12 and "abstained" not in caplog.text


@pytest.fixture
def train_two(tmp_path):
    def run(second):
        second.__name__ = "second"
        return tiny.train(tmp_path, reward=[tiny.noise, second])

    return run


def test_the_last_error_names_gradients_that_were_not_finite(tmp_path):
    class Spoil(afterword.Callback):
        def on_gradient(self, run):
            torch.fill_(next(run.model.parameters()).grad, math.nan)

    with pytest.raises(RunError, match="No update was made: the gradient was not finite"):
        tiny.train(tmp_path, callbacks=[Spoil()])
