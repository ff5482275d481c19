"""Time the phases of a step."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from afterword._support import activity

_SHOWN_AS = {
    "sample": "sampling",
    "reward": "scoring",
    "teacher": "asking the teacher",
    "update": "updating",
    "eval": "evaluating",
}


class Stopwatch:
    """A timer that adds up the seconds spent in each named phase, and notes which is under way.

    It waits for `device`, whose queued work would else count towards a later phase.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = None if device is None or device.type == "meta" else device
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = self._now()
        with activity.phase(_SHOWN_AS.get(phase)):
            yield
            self._seconds[f"time/{phase}"] += self._now() - start

    @contextmanager
    def waiting(self, busy: Callable[[], float]) -> Iterator[None]:
        """Add to the phase `wait` the time that passes without the clock `busy` advancing."""
        start = time.perf_counter() - busy()
        yield
        self._seconds["time/wait"] += max(time.perf_counter() - busy() - start, 0)

    def read(self) -> dict[str, float]:
        """Return the seconds of each phase since the last reading, and reset them."""
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds

    def _now(self) -> float:
        if self._device is not None:
            torch.get_device_module(self._device).synchronize()
        return time.perf_counter()
