"""Run users' code under a time limit, and stop it. Rewards, tools, environments and agents all do.

Code on the main thread is interrupted, a coroutine is cancelled, and a process is killed. Python
cannot stop any other thread, so `report_unstopped` names the code that is left running on one.
"""

import asyncio
import inspect
import logging
import subprocess
import threading
from collections.abc import Awaitable, Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from afterword.user_code.alarm import Alarm, OutOfTime, can_interrupt
from afterword.user_code.containment import LIBRARIES
from afterword.user_code.processes import kill_tree
from afterword.user_code.threads import Thread, event_loop

__all__ = ["Job", "OutOfTime", "call", "report_unstopped", "start", "wait"]

log = logging.getLogger(__name__)

T = TypeVar("T")

_GRACE_SECONDS = 0.25  # for stopped code to clean up and end

_stopped: SimpleQueue["Job"] = SimpleQueue()  # those that may still be running


def call(function: Callable[[], T], seconds: float) -> T:
    """Call `function`, and raise `OutOfTime` if it takes longer than `seconds`.

    It stays on the main thread where it can. An async function's awaitable is returned as it is.
    """
    if can_interrupt():
        return Alarm(seconds).call(function)
    job = Job(lambda: [function()])
    try:
        return wait(job.future, seconds)[0]
    except OutOfTime:
        job.stop()
        report_unstopped()
        raise


def start(awaitable: Awaitable[T]) -> Future[T]:
    """Schedule an awaitable on the shared event loop."""

    async def awaited() -> T:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(awaited(), event_loop().loop)


def wait(future: Future[T], seconds: float) -> T:
    """Return a future's result, or cancel it and raise `OutOfTime` after `seconds`."""
    try:
        future.exception(min(max(seconds, 0), threading.TIMEOUT_MAX))
    except TimeoutError:
        if future.cancel():
            _replace_blocked_loop()
        raise OutOfTime from None
    return future.result()


class Job:
    """One call of users' code, plain or async, that runs while its caller does other work."""

    def __init__(self, function: Callable[[], Any], thread: Thread | None = None) -> None:
        """Begin the call. A plain function runs on `thread`, or else on a new one."""
        self.task: Future[Any] | None = None
        self.thread: Thread | None = None
        if inspect.iscoroutinefunction(function):
            self.future = self.task = start(_awaited(function))
        else:
            self.thread = thread or Thread()
            self.future = self.thread.submit(partial(self._run, function))
            if not thread:
                self.thread.close()

    def stop(self) -> None:
        """Cancel the call if it is async, or else kill any process that it is waiting for."""
        if self.future.done():
            return
        if self.task:
            self.task.cancel()
        elif self.thread:
            objects = [frame.f_locals.get("self") for frame in self.thread.frames()]
            for process in objects:
                if isinstance(process, subprocess.Popen) and process.returncode is None:
                    kill_tree(process.pid)
        _stopped.put(self)

    def _run(self, function: Callable[[], Any]) -> Any:
        result = function()
        if not inspect.isawaitable(result):
            return result
        self.task = start(result)
        return self.task.result()


def report_unstopped() -> None:
    """Give the jobs that were stopped a moment to end, and warn of those that do not."""
    jobs = []
    with suppress(Empty):
        while True:
            jobs.append(_stopped.get_nowait())
    if any(job.task for job in jobs):
        _replace_blocked_loop()
    plain = {job.future: job.thread for job in jobs if job.thread and not job.task}
    left = futures.wait(plain, _GRACE_SECONDS).not_done
    for place in sorted({_place(plain[future]) for future in left}):
        _warn(place)


async def _awaited(function: Callable[[], Awaitable[T]]) -> T:
    """Call an async function on the loop, so that wrong arguments fail like any other error."""
    return await function()


def _replace_blocked_loop() -> None:
    """Replace a blocked event loop, on which every later coroutine would time out too."""
    current = event_loop()
    if current.is_blocked():
        event_loop.cache_clear()
        _warn(_place(current.thread))


def _place(thread: Thread) -> str:
    """Name the innermost line of the user's own code that a thread is running."""
    for frame in thread.frames():
        code = frame.f_code
        if not code.co_filename.startswith(LIBRARIES):
            return f"{code.co_name} ({code.co_filename}, line {frame.f_lineno})"
    return "A call of your code"


def _warn(place: str) -> None:
    log.warning(
        "%s timed out and is still running: Python cannot stop it on that thread. If it is "
        "computing, it slows every later step. Run such work with subprocess.run and a timeout.",
        place,
    )
