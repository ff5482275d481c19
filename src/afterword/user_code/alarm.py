"""Interrupt the main thread at a deadline. Python can raise an exception in no other thread."""

import _thread
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

_REPEAT = 0.5  # seconds between interruptions, once the time is up
# Checkers use SIGALRM, and schedulers SIGUSR. Windows has no such signal.
_SIGNAL = signal.SIGVTALRM if hasattr(signal, "SIGVTALRM") else 0


class OutOfTime(BaseException):
    """The signal that a time limit has passed.

    It is not an Exception, so that an `except Exception` in the user's code cannot swallow it.
    """


class _Insistent(OutOfTime):
    """An interruption that is repeated as soon as a bare `except:` has dropped it.

    The repeat comes where the loop around that `try` jumps back, which is outside the `try`.
    """

    # Not a Python function, or the repeat would be raised inside it and ignored.
    __del__ = staticmethod(partial(_thread.interrupt_main, _SIGNAL))  # type: ignore[arg-type]


def can_interrupt() -> bool:
    """Check whether an `Alarm` works in this thread."""
    return bool(_SIGNAL) and threading.current_thread() is threading.main_thread()


class Alarm:
    """A time limit on one call."""

    def __init__(self, seconds: float) -> None:
        self._seconds = min(seconds, 1e8)  # the timers refuse much more
        self._deadline = time.monotonic() + self._seconds
        self._first_rang: float | None = None
        self._over = threading.Event()

    def call(self, function: Callable[[], T]) -> T:
        """Call `function`, and raise `OutOfTime` in it at the deadline."""
        # A thread keeps the time of code that waits. It cannot run beside code that holds the
        # GIL, as a regex or a huge power does, so the kernel's timer of processor time does too.
        clock = threading.Thread(target=self._keep_time, daemon=True)
        handler = signal.signal(_SIGNAL, self)
        timer = signal.setitimer(signal.ITIMER_VIRTUAL, self._seconds / 4)
        clock.start()
        try:
            result = _interruptible(function)
        except (Exception, OutOfTime):
            if self._first_rang is None:
                raise
        finally:
            self._over.set()
            clock.join()
            signal.signal(_SIGNAL, signal.SIG_IGN)  # drops one that is on its way
            signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
            signal.signal(_SIGNAL, handler)
        if self._first_rang is not None:  # even if the function caught it and returned
            raise OutOfTime
        return result

    def __call__(self, _: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        signal.setitimer(signal.ITIMER_VIRTUAL, max(self._deadline - now, _REPEAT) / 4)
        stack = (caller.f_code for caller, _ in traceback.walk_stack(frame))
        if now < self._deadline or self._over.is_set() or _interruptible.__code__ not in stack:
            return
        if self._first_rang is None:
            self._first_rang = now
            raise OutOfTime
        if now - self._first_rang > _REPEAT / 2:  # it has had time to clean up
            raise _Insistent

    def _keep_time(self) -> None:
        pause = self._seconds
        while not self._over.wait(pause):
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
            pause = _REPEAT


def _interruptible(function: Callable[[], T]) -> T:
    """Mark the stack: the alarm raises only below this frame, and never in our own cleanup."""
    return function()


def _forget_in_child() -> None:
    if isinstance(signal.getsignal(_SIGNAL), Alarm):
        signal.signal(_SIGNAL, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
