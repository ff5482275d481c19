"""Handle the signals that end a process, so that users' code is not left running or unclosed."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_displaced: dict[int, Any] = {}  # the handlers that ours replace
_forking = threading.local()


class Terminated(SystemExit):
    """The exit that a signal asks for, as opposed to a `sys.exit` in users' code."""


def fatal(*names: str) -> list[int]:
    """List those of the named signals that would kill. nohup ignores SIGHUP, for one."""
    numbers = [signal.Signals[name] for name in names if name in signal.Signals.__members__]
    return [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle these signals, unless this is not the main thread or an outer block handles some."""
    if threading.current_thread() is not threading.main_thread() or _displaced:
        yield
        return
    try:
        for number in numbers:
            _displaced[number] = signal.signal(number, handler) or signal.SIG_DFL
        yield
    finally:
        _restore_handlers()


class Termination:
    """Turns SIGTERM and SIGHUP into `Terminated`, so that `finally` blocks run."""

    def __init__(self) -> None:
        self._signal, self._is_deferred = 0, False

    @contextmanager
    def raised(self) -> Iterator[None]:
        with handling(fatal("SIGTERM", "SIGHUP", "SIGQUIT"), self._note):
            yield
        self._raise()  # users' code may have swallowed it

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold the exception back until the end of a block that must not be left half done."""
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False
        self._raise()

    def _note(self, number: int, _: object) -> None:
        if self._signal:  # a closing terminal sends two, and the second would cut the cleanup
            return
        self._signal = number
        if not self._is_deferred:
            self._raise()

    def _raise(self) -> None:
        if self._signal:
            raise Terminated(128 + self._signal)


def _restore_handlers() -> None:
    while _displaced:
        signal.signal(*_displaced.popitem())


def _block() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_displaced))


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _start_child() -> None:
    _restore_handlers()
    _unblock()


# With our handlers, a forked worker would survive the SIGTERM that its pool ends it with. Signals
# are blocked across the fork, or one that came before the child had run would still be lost.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_start_child)
