"""Defer fatal signals to the end of the step, so that the run can be saved."""

import os
import signal
from contextlib import ExitStack, suppress
from typing import Self

from afterword.distributed.group import ProcessGroup
from afterword.user_code.signals import fatal, handling

_ALWAYS = [signal.SIGINT, signal.SIGTERM]
# Taken only where they would kill, since a caller may handle them.
_IF_FATAL = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")


class Interrupts:
    """A context manager that records a fatal signal in place of dying of it."""

    def __init__(self) -> None:
        self.signal = 0
        self._handlers = ExitStack()

    def __enter__(self) -> Self:
        # A run that a callback starts leaves the signals to the run around it.
        self._handlers.enter_context(handling([*_ALWAYS, *fatal(*_IF_FATAL)], self._note))
        return self

    def __exit__(self, *_: object) -> None:
        self._handlers.close()

    def agreed(self, processes: ProcessGroup) -> bool:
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
