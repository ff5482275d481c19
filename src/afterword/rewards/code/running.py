"""Run a script, or a program with its tests, in sandboxes and under limits."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from multiprocessing.connection import wait
from typing import NamedTuple

import psutil

from afterword.rewards.code.layouts import Asserts
from afterword.rewards.code.sandbox import (
    MEMORY_BYTES,
    OUTPUT_BYTES,
    Sandbox,
    memory_file,
    read,
    unavailable,
)

MOST_THREADS = 32
# Processor time does not depend on how busy the machine is. The clock only ends what waits.
_CLOCK_FACTOR, _START_SECONDS = 3, 2.0
_WATCH_SECONDS = 0.1


class Output(NamedTuple):
    """What a script did."""

    stdout: str
    stderr: str
    failure: str  # why it did not end well, or ""


class Runner:
    """Runs programs, each for at most `seconds` of processor time. Any thread may use it."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._stopped = threading.Event()

    def stop(self) -> None:
        """End all that is running, and all that is started later."""
        self._stopped.set()

    def script(self, source: str, text: str = "") -> Output:
        """Run a program as `__main__`, with `text` on its standard input."""
        with ExitStack() as stack:
            stdin, stdout = memory_file(stack, text.encode(errors="replace")), memory_file(stack)
            job = {"role": "script", "source": source}
            sandbox = Sandbox(stack, job, stdin.fileno(), stdout.fileno())
            failure = self._watch([sandbox])
            status = 0 if failure else sandbox.status()
            written = read(stdout), read(sandbox.errors)
        out, errors = (x.decode(errors="replace") for x in written)
        if max(map(len, written)) >= OUTPUT_BYTES:
            failure = f"the program printed {OUTPUT_BYTES // 2**20} MB, which is the limit"
        elif status:
            last_line = errors.strip().rpartition("\n")[2][:200]
            failure = last_line if status == 1 and last_line else _ending("the program", status)
        return Output(out, errors, failure)

    def asserts(self, sources: Sequence[str], tests: Asserts) -> str:
        """Run a program in one sandbox and its tests in another. Return why they failed, or ""."""
        with ExitStack() as stack:
            verdict = memory_file(stack)
            with ExitStack() as pipes:  # our ends are closed, so that each side sees the other go
                calls, answers = _pipe(pipes), _pipe(pipes)
                job = {"role": "program", "sources": list(sources)}
                program = Sandbox(stack, job, calls[0], answers[1])
                checks = {"role": "tests", "verdict_fd": verdict.fileno(), **tests._asdict()}
                checker = Sandbox(stack, checks, answers[0], calls[1], verdict.fileno())
            failure = self._watch([checker, program])
            if failure:
                return failure
            status = checker.status()
            if wait([program.ended], 0):
                program.status()  # in case it was the sandbox that failed
            return _ending("the tests", status) if status else json.loads(read(verdict) or '"?"')

    def _watch(self, sandboxes: list[Sandbox]) -> str:
        """Wait for the first sandbox to end. If any passes a limit before that, say which."""
        patience = _START_SECONDS + _CLOCK_FACTOR * self._seconds
        deadline = time.monotonic() + patience
        while not wait([sandboxes[0].ended], _WATCH_SECONDS):
            seconds, threads = zip(*(x.usage() for x in sandboxes), strict=True)
            if max(threads) > MOST_THREADS:
                return f"the program started more than {MOST_THREADS} threads"
            if max(seconds) > self._seconds:
                return f"timed out after {self._seconds:g} seconds of processor time"
            if time.monotonic() > deadline or self._stopped.is_set():
                return f"timed out after waiting for {patience:g} seconds"
        return ""


@cache
def require_sandbox() -> None:
    """Raise a UsageError, with the cure, unless a program can run in a sandbox."""
    if sys.platform != "linux":
        raise unavailable("this is not Linux")
    output = Runner(10).script("print(6 * 7)")
    if output.stdout != "42\n":
        raise unavailable(output.failure)


def most_at_once() -> int:
    """Return how many programs may run together: one for each core, if the memory allows."""
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(cores, psutil.virtual_memory().available // (2 * MEMORY_BYTES)))


def _pipe(stack: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        stack.callback(os.close, end)
    return ends


def _ending(name: str, status: int) -> str:
    if status - 128 in signal.valid_signals():  # as a shell reports it
        return f"{name} ended by a signal: {signal.strsignal(status - 128)}"
    return f"{name} exited with status {status}"
