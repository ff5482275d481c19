"""Run users' code, plain or async, in this process and under a time limit."""

import asyncio
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import cache
from itertools import takewhile
from queue import SimpleQueue
from types import FrameType
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_REPEAT = 0.5  # seconds between interruptions, once the time is up


class OutOfTime(BaseException):
    """The signal that a time limit has passed.

    It is not an Exception, so that an `except Exception` in the user's code cannot swallow it.
    """


def call(function: Callable[[], T], seconds: float) -> T:
    """Call `function`, and raise `OutOfTime` if it takes longer than `seconds`.

    It stays on the main thread where it can, since checkers often set alarms of their own.
    """
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGVTALRM"):
        return _Alarm(seconds).call(function)
    with closing(Thread()) as thread:
        return wait(thread.submit(function), seconds)


def start(awaitable: Awaitable[T]) -> Future[T]:
    """Schedule an awaitable on the shared event loop."""

    async def awaited() -> T:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(awaited(), _event_loop())


def wait(future: Future[T], seconds: float) -> T:
    """Return a future's result, or cancel it and raise `OutOfTime` after `seconds`."""
    try:
        future.exception(min(max(seconds, 0), threading.TIMEOUT_MAX))
    except TimeoutError:
        if future.cancel():
            replace_blocked_loop()
        raise OutOfTime from None
    return future.result()


class _Alarm:
    """A timer that interrupts the main thread with SIGVTALRM.

    Checkers use SIGALRM, and schedulers SIGUSR.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = min(seconds, 1e8)  # the timers refuse much more
        self.deadline = time.monotonic() + self.seconds
        self.has_rung = False
        self._over = threading.Event()

    def call(self, function: Callable[[], T]) -> T:
        # A thread keeps the time of code that waits. It cannot run beside code that holds the
        # GIL, as a regex or a huge power does, so the kernel's timer of processor time does too.
        clock = threading.Thread(target=self._keep_time, daemon=True)
        tracer, handler = sys.gettrace(), signal.signal(signal.SIGVTALRM, self)
        timer = signal.setitimer(signal.ITIMER_VIRTUAL, self.seconds / 4)
        clock.start()
        try:
            result = _interruptible(function)
        except Exception:
            if not self.has_rung:
                raise
        finally:
            self._over.set()
            clock.join()
            signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # drops one that is on its way
            signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
            signal.signal(signal.SIGVTALRM, handler)
            if self.has_rung:
                sys.settrace(tracer)
        if self.has_rung:  # the function caught it, so its result is not to be trusted
            raise OutOfTime
        return result

    def __call__(self, _: int, frame: FrameType | None) -> None:
        left = self.deadline - time.monotonic()
        signal.setitimer(signal.ITIMER_VIRTUAL, max(left / 4, _REPEAT / 4))
        stack = [caller for caller, _ in traceback.walk_stack(frame)]
        inside = list(takewhile(lambda x: x.f_code is not _interruptible.__code__, stack))
        if left > 0 or self._over.is_set() or len(inside) == len(stack):
            return
        if self.has_rung:
            # A bare `except:` may have swallowed the last one. Raise again from inside it.
            sys.settrace(lambda *_: None)
            for caller in inside:
                caller.f_trace = _raise_at_next_line
        self.has_rung, self.deadline = True, time.monotonic() + _REPEAT / 2
        raise OutOfTime

    def _keep_time(self) -> None:
        pause = self.seconds
        while not self._over.wait(pause):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
            pause = _REPEAT


def _interruptible(function: Callable[[], T]) -> T:
    """Mark the stack: the alarm raises only below this frame, and never in our own cleanup."""
    return function()


def _raise_at_next_line(frame: FrameType, event: str, _: Any) -> Any:
    if event == "line":
        raise OutOfTime
    return _raise_at_next_line


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Start the process's one event loop, so that a reward's clients outlive a batch."""
    loop = asyncio.new_event_loop()

    def run() -> NoReturn:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # the task that raised it keeps it
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


def replace_blocked_loop() -> None:
    """Replace a blocked event loop, on which every later coroutine would time out too."""
    answered = threading.Event()
    _event_loop().call_soon_threadsafe(answered.set)
    if not answered.wait(_REPEAT):
        _event_loop.cache_clear()


class Thread:
    """Runs functions in turn. An executor's thread is joined at exit, so a hang would stay."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put((function, future))
        return future

    def close(self) -> None:
        """Let the thread end, once its functions have."""
        self._jobs.put(None)

    def _work(self) -> None:
        for function, future in iter(self._jobs.get, None):
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)


def _forget_in_child() -> None:
    _event_loop.cache_clear()  # its thread stayed in the parent
    if isinstance(signal.getsignal(signal.SIGVTALRM), _Alarm):
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
