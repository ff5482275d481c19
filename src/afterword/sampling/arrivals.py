"""Hold requests until it is worth starting a pass for them."""

import math
import threading
import time
from collections import deque
from typing import NamedTuple

from afterword.sampling.sequence import SampledSequence

_QUIET_PASSES = 2  # a pause this long ends a burst of requests,
_MOST_PASSES = 8  # and no request is held for longer than this


class _Arrival(NamedTuple):
    sequence: SampledSequence
    thread: int
    time: float


class Arrivals:
    """The requests that the scheduler has not seen yet. Any thread may add one.

    Agents' calls come in bursts, a few milliseconds apart. A prefill reads all the weights however
    few its tokens are, so it pays to let a burst end and read it in one pass.
    """

    def __init__(self) -> None:
        self._queue: deque[_Arrival] = deque()
        self._pass_seconds = math.inf  # the quickest so far

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, sequence: SampledSequence) -> None:
        self._queue.append(_Arrival(sequence, threading.get_ident(), time.monotonic()))

    def note_pass(self, seconds: float) -> None:
        self._pass_seconds = min(self._pass_seconds, seconds)

    def seconds_to_hold(self, expected: int) -> float:
        """Return how much longer to wait for more, if `expected` may come in all."""
        if not 0 < len(self._queue) < expected or self._pass_seconds == math.inf:
            return 0
        first, last = self._queue[0], self._queue[-1]
        if last.thread == threading.get_ident():  # which cannot add another while it waits
            return 0
        quiet, most = (passes * self._pass_seconds for passes in (_QUIET_PASSES, _MOST_PASSES))
        return max(0, min(last.time + quiet, first.time + most) - time.monotonic())

    def take(self) -> list[SampledSequence]:
        return [self._queue.popleft().sequence for _ in range(len(self._queue))]
