"""Show how far a job has come: a bar on a terminal, or a line now and then in a log file."""

import threading
import time
from contextlib import ExitStack
from datetime import timedelta
from typing import Self

from afterword._support import activity
from afterword._support.terminal import console, progress_bar, say

_TICK_SECONDS = 0.5
_SLOW_SECONDS = 5.0  # a log hears nothing of the inside of a faster step
_LONGEST_SILENCE = 300.0


class Progress:
    """The progress of a job of several steps, and of the step under way.

    A thread of its own looks at the open phases, so a step does no printing and never waits.
    """

    def __init__(self, title: str, steps: int, done: int = 0) -> None:
        self._steps, self._first, self._done = steps, done, done
        self._began = self._step_began = self._last_line = time.monotonic()
        self._bar = progress_bar()
        self._task = self._bar.add_task(title, total=steps, completed=done, status="")
        self._stop, self._stack = threading.Event(), ExitStack()

    def __enter__(self) -> Self:
        self._phases = self._stack.enter_context(activity.watched())
        if console.is_terminal:
            self._stack.enter_context(self._bar)
        ticker = threading.Thread(target=self._tick, name="afterword-progress", daemon=True)
        ticker.start()
        self._stack.callback(ticker.join)
        self._stack.callback(self._stop.set)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def finish_step(self, step: int, status: str) -> None:
        """Count a step. A log gets the first, every slow one, and about 25 of the others."""
        now = time.monotonic()
        was_slow = now - self._step_began >= _SLOW_SECONDS
        self._done, self._step_began = step, now
        self._bar.update(self._task, completed=step, status=status)
        is_due = was_slow or step == self._first + 1 or step % max(1, self._steps // 25) == 0
        if is_due and not console.is_terminal:
            pace = (now - self._began) / max(step - self._first, 1)
            say(f"step {step}/{self._steps}  {status}  {_clock(pace * (self._steps - step))} left")
            self._last_line = now

    def _tick(self) -> None:
        while not self._stop.wait(_TICK_SECONDS):
            now, doing = time.monotonic(), ", ".join(map(str, list(self._phases)))
            if console.is_terminal:
                self._bar.update(self._task, doing=doing)
            elif doing and self._is_line_due(now):
                done = f"{self._done}/{self._steps} steps done in {_clock(now - self._began)}"
                say(f"  {doing}; {done}")
                self._last_line = now

    def _is_line_due(self, now: float) -> bool:
        """Check whether the step is slow, and the log silent. Lines thin out as the job ages."""
        silence = min(max((now - self._began) / 3, _SLOW_SECONDS), _LONGEST_SILENCE)
        return now - self._step_began >= _SLOW_SECONDS and now - self._last_line >= silence


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
