"""What a run shows while a step is under way."""

import io
import threading

import pytest
import tiny

import afterword
from afterword._support import terminal


class Screen(io.StringIO):
    """Standard error, on which a test can wait for some words."""

    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()

    def write(self, text):
        with self.changed:
            self.changed.notify_all()
            return super().write(text)

    def shows(self, words):
        with self.changed:
            return self.changed.wait_for(lambda: words in self.getvalue(), timeout=20)


@pytest.fixture
def screen(monkeypatch):
    monkeypatch.setattr(terminal.console, "_file", screen := Screen())
    return screen


@pytest.fixture
def every_step_is_slow(monkeypatch):
    monkeypatch.setattr("afterword._support.progress._TICK_SECONDS", 0.01)
    monkeypatch.setattr("afterword._support.progress._SLOW_SECONDS", 0)
    monkeypatch.setattr("afterword._support.progress._LONGEST_SILENCE", 0)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_each_phase_shows_while_it_lasts(
    train, screen, every_step_is_slow, monkeypatch, is_terminal
):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal.console, "_force_terminal", is_terminal)
    monkeypatch.setattr(terminal.console, "is_interactive", is_terminal)
    expected, seen = iter(["  evaluating", "  scoring", ""]), []

    def reward(completions):
        seen.append(screen.shows(next(expected)))
        return tiny.noise(completions)

    class Updating(afterword.Callback):
        def on_gradient(self, run):
            seen.append(screen.shows("  updating (0 of 1 passes)"))

    train(reward=reward, eval_data=["ba"], steps=1, quiet=False, callbacks=[Updating()])
    assert seen == [True] * 4
    assert "afterword-progress" not in [thread.name for thread in threading.enumerate()]


def test_a_quiet_run_shows_none(train, screen, every_step_is_slow):
    train(steps=1)
    assert not screen.getvalue()


def test_a_log_hears_of_the_first_step_of_a_long_run(train, screen):
    class Stop(afterword.Callback):
        def on_step(self, run, metrics):
            run.stop()

    train(steps=1000, quiet=False, callbacks=[Stop()])
    assert "step 1/1000" in screen.getvalue()
