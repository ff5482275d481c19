"""Ctrl-C and SIGTERM end a run at the end of its step, once it is saved."""

import logging
import os
import signal
import threading
from typing import Any, NoReturn, Self

from afterword.processes import Processes

log = logging.getLogger(__name__)


class Interrupts:
    def __init__(self) -> None:
        self.signal = 0
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def agreed(self, processes: Processes) -> bool:
        self.signal = max(processes.gather([self.signal])) or self.signal
        return bool(self.signal)

    def leave(self, step: int) -> NoReturn:
        log.warning("Stopped and saved after step %d. Continue with --resume.", step)
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)

    def _note(self, number: int, _: object) -> None:
        # torchrun passes on a Ctrl-C that its workers have already had from the terminal.
        if self.signal and number == signal.SIGINT and "WORLD_SIZE" not in os.environ:
            raise KeyboardInterrupt
        self.signal = number
        os.write(2, b"\nSaving at the end of this step. Ctrl-C again leaves without saving.\n")
