"""Time the phases of a step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """A timer that adds up the seconds spent in each named phase."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[f"time/{phase}"] += time.perf_counter() - start

    def read(self) -> dict[str, float]:
        """Return the seconds of each phase since the last reading, and reset them."""
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds
