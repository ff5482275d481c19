"""The threads that users' code runs on: one for each caller, and one for the event loop."""

import asyncio
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import cache
from queue import SimpleQueue
from types import FrameType
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_BLOCKED_SECONDS = 0.5  # for which one task may hold the event loop


class Thread:
    """Runs functions in turn. An executor's thread is joined at exit, so a hang would stay."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put((function, future))
        return future

    def close(self) -> None:
        """Let the thread end, once its functions have."""
        self._jobs.put(None)

    def frames(self) -> list[FrameType]:
        """List what the thread is running, innermost first."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        return [caller for caller, _ in traceback.walk_stack(frame)] if frame else []

    def _work(self) -> None:
        for function, future in iter(self._jobs.get, None):
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Run one function on a new thread."""
    with closing(Thread()) as thread:
        return thread.submit(function)


class EventLoop:
    """An asyncio loop that runs on a thread of its own."""

    def __init__(self) -> None:
        self.loop, self.thread = asyncio.new_event_loop(), Thread()
        self.thread.submit(self._run)

    def is_blocked(self) -> bool:
        """Check for a task that does not await. A loop with many tasks is only slow."""
        answered, task = threading.Event(), asyncio.current_task(self.loop)
        self.loop.call_soon_threadsafe(answered.set)
        while not answered.wait(_BLOCKED_SECONDS):
            earlier, task = task, asyncio.current_task(self.loop)
            if task is earlier:
                return True
        return False

    def _run(self) -> NoReturn:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # the task that raised it keeps it
                self.loop.run_forever()


@cache
def event_loop() -> EventLoop:
    """Return the process's one event loop, so that a reward's clients outlive a batch."""
    return EventLoop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=event_loop.cache_clear)  # its thread stayed in the parent
