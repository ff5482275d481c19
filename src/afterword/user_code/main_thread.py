"""Run plain functions on the main thread, where they can be interrupted, until they prove to wait.

Under the GIL, threads do not speed up Python code that computes, and they make it impossible to
stop. They help only code that waits, as for a server, so only such code is sent to them.
"""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from afterword.user_code.alarm import Alarm, OutOfTime, can_interrupt
from afterword.user_code.containment import contained
from afterword.user_code.threads import in_thread

# A function waits if it uses the processor for less than this share of such a stretch of its time.
_WAITING_SHARE, _STRETCH_SECONDS = 0.1, 0.2


@dataclass
class _Usage:
    """The time that a function's calls have taken, in the present stretch."""

    seconds: float = 0.0
    processor_seconds: float = 0.0
    is_waiting: bool = False

    def add(self, seconds: float, processor_seconds: float) -> None:
        self.seconds += seconds
        self.processor_seconds += processor_seconds
        if self.seconds >= _STRETCH_SECONDS:
            self.is_waiting = self.processor_seconds < _WAITING_SHARE * self.seconds
            self.seconds = self.processor_seconds = 0.0


class MainThread:
    """The calls that one batch makes on the main thread. Make it on the thread that will call."""

    def __init__(self) -> None:
        self._is_available = can_interrupt()
        self._usage: dict[str, _Usage] = defaultdict(_Usage)
        self._processor_time = _processor_clock()

    def takes(self, name: str) -> bool:
        """Check whether the function of this name should run here."""
        return self._is_available and not self._usage[name].is_waiting

    def call(
        self,
        name: str,
        function: Callable[[], Any],
        seconds: float,
        meanwhile: Callable[[Future[Any]], None],
    ) -> Future[Any]:
        """Call a function, and return its finished future.

        If it proves to wait, another thread calls `meanwhile` with that future, to do the
        caller's own work until the future is done.
        """
        future: Future[Any] = Future()
        watching = in_thread(partial(self._watch, self._usage[name], future, meanwhile))
        try:
            with contained(), _outside_event_loop():
                future.set_result(Alarm(seconds).call(function))
        except (Exception, OutOfTime) as error:
            future.set_exception(error)
        finally:
            if not future.done():  # the run is being stopped
                future.set_exception(OutOfTime())
            watching.result()
        return future

    def _watch(
        self, usage: _Usage, future: Future[Any], meanwhile: Callable[[Future[Any]], None]
    ) -> None:
        before = time.monotonic(), self._processor_time()
        while not future.done() and not usage.is_waiting:
            wait([future], _STRETCH_SECONDS - usage.seconds)
            now = time.monotonic(), self._processor_time()
            usage.add(now[0] - before[0], now[1] - before[1])
            before = now
        if usage.is_waiting:
            meanwhile(future)


@contextmanager
def _outside_event_loop() -> Iterator[None]:
    """Let a function use `asyncio.run`, even in a notebook, whose own loop is on this thread."""
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)


def _processor_clock() -> Callable[[], float]:
    """Return a clock of this thread's processor time, which any thread can read."""
    if not hasattr(time, "pthread_getcpuclockid"):  # macOS has only the whole process's
        return time.process_time
    return partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))
