"""Keep users' code from disturbing a run by its exits, prints, `chdir` and edits to data."""

import copy
import dis
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from afterword.user_code.alarm import OutOfTime
from afterword.user_code.signals import Terminated

LIBRARIES = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))


class Escaped(Exception):
    """A wrapper of its `__cause__`, such as a SystemExit, which `except Exception` would miss."""


@contextmanager
def contained() -> Iterator[None]:
    """Run users' code with its output on standard error, and restore the working directory.

    Whatever it raises comes out as an Exception, apart from a real signal and `OutOfTime`.
    """
    folder, pid = Path.cwd(), os.getpid()
    try:
        with _diversion:
            yield
    except BaseException as error:
        if os.getpid() != pid:  # a child of `os.fork` must not go on to save the run
            os._exit(0 if isinstance(error, SystemExit) and not error.code else 1)
        if isinstance(error, Exception | OutOfTime | Terminated) or _is_ctrl_c(error):
            raise
        raise Escaped from error
    finally:
        os.chdir(folder)


def copied(value: Any) -> Any:
    """Deep-copy a value. What cannot be copied, such as a connection in a row, is shared."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if type(value) is list:
        return [copied(item) for item in value]
    try:
        return copy.deepcopy(value)
    except Exception:
        return value


def _is_ctrl_c(error: BaseException) -> bool:
    """Check for a KeyboardInterrupt that no `raise` in the user's own code made."""
    last = error.__traceback__
    if not isinstance(error, KeyboardInterrupt) or not last:
        return False
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_raise = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return not is_raise or code.co_filename.startswith(LIBRARIES)


class _Diversion:
    """A redirection of standard output to standard error, while any thread is inside it."""

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._divert(self._undo)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()

    def _divert(self, undo: ExitStack) -> None:
        stdout = sys.stdout
        with suppress(OSError, AttributeError):  # a daemon may have no standard output
            stdout.flush()
            saved = os.dup(1)  # child processes write to the descriptor
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, 1)
            undo.callback(stdout.flush)
            os.dup2(2, 1)
        undo.enter_context(redirect_stdout(sys.stderr))
        undo.enter_context(redirect_stderr(sys.stderr))  # undoes a checker's own redirection


_diversion = _Diversion()
