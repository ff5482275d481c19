"""Running users' code, plain or async, under a time limit."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


class OutOfTime(BaseException):
    """Not an Exception, so that an `except Exception` in the user's code cannot swallow it."""


def call(function: Callable[[], T], seconds: float) -> T:
    """Stays on the main thread where it can, since checkers often set alarms of their own."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(
        signal, "SIGVTALRM"
    ):
        return wait(_in_thread(function), seconds)

    def interrupt(*_: Any) -> None:
        raise OutOfTime

    # Checkers use SIGALRM, and job schedulers the two user signals.
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    earlier = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        timer.start()
        return function()
    finally:
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGVTALRM, earlier)


def start(awaitable: Awaitable[T]) -> Future[T]:
    async def awaited() -> T:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(awaited(), _event_loop())


def wait(future: Future[T], seconds: float) -> T:
    try:
        future.exception(max(seconds, 0))
    except TimeoutError:
        future.cancel()
        raise OutOfTime from None
    return future.result()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the process, so that a reward's clients stay usable from batch to batch."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _in_thread(function: Callable[[], T]) -> Future[T]:
    # An executor's threads are joined at exit, so one that hangs would hang the program.
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
