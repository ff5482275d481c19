"""Defer fatal signals to the end of the step, so that the run can be saved."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any, Self

from afterword._support.processes import Processes

_ALWAYS = [signal.SIGINT, signal.SIGTERM]
# Taken only where they would kill: nohup ignores SIGHUP, and a caller may handle the others.
_IF_FATAL = [
    getattr(signal, name)
    for name in ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")
    if hasattr(signal, name)
]

_displaced: dict[int, Any] = {}  # the handlers that ours replace
_forking = threading.local()


class Interrupts:
    """A context manager that records a fatal signal in place of dying of it."""

    def __init__(self) -> None:
        self.signal = 0
        self._is_installed = False

    def __enter__(self) -> Self:
        # A run that a callback starts leaves the signals to the run around it.
        if threading.current_thread() is threading.main_thread() and not _displaced:
            self._is_installed = True
            for number in _ALWAYS + [x for x in _IF_FATAL if signal.getsignal(x) == signal.SIG_DFL]:
                _displaced[number] = signal.signal(number, self._note) or signal.SIG_DFL
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_installed:
            _restore_handlers()

    def agreed(self, processes: Processes) -> bool:
        """Share any signal among the processes; return whether one of them has had one."""
        self.signal = max(processes.gather([self.signal])) or self.signal
        return bool(self.signal)

    def exception(self) -> BaseException:
        """Return the exception that gives the exit status which the signal would have given."""
        is_ctrl_c = self.signal == signal.SIGINT
        return KeyboardInterrupt() if is_ctrl_c else SystemExit(128 + self.signal)

    def _note(self, number: int, _: object) -> None:
        # torchrun passes on a Ctrl-C that its workers have already had from the terminal.
        if self.signal and number == signal.SIGINT and "WORLD_SIZE" not in os.environ:
            raise KeyboardInterrupt
        self.signal = number
        with suppress(OSError):  # after SIGHUP the terminal is gone
            os.write(2, b"\nStopping at the end of this step. Ctrl-C again gives the step up.\n")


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
