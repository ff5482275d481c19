"""Call an environment or a tool under a time limit, so that a failure is only a result."""

import inspect
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from afterword.rollouts.episodes.failures import Failure
from afterword.user_code import time_limit
from afterword.user_code.containment import contained
from afterword.user_code.threads import Thread


class UserCall(NamedTuple):
    """A call of the user's code, and what checks and converts its result."""

    name: str  # of what is called, in a `Failure`
    seconds: float
    function: Callable[[], object]
    check: Callable[[object], object]
    tool: str = ""  # the name of a plain tool, which is not tied to its episode's thread

    def result(self, get: Callable[[], object]) -> object:
        """Check what `get` returns for the call. Return that, or a `Failure`."""
        result = self.attempt(get)
        if isinstance(result, Failure):
            return result
        checked = self.attempt(partial(self.check, result))
        return replace(checked, has_crashed=False) if isinstance(checked, Failure) else checked

    def attempt(self, function: Callable[[], object]) -> object:
        try:
            with contained():
                return function()
        except time_limit.OutOfTime:
            return self.timed_out()
        except Exception as error:
            return Failure.raised(self.name, error)

    def timed_out(self) -> Failure:
        return Failure(f"{self.name} timed out after {self.seconds:g} seconds (env_timeout)")


def run_calls(calls: Iterable[UserCall]) -> list[object]:
    """Run plain calls in turn and async ones together. One that fails gives a `Failure`."""

    def start(call: UserCall) -> object:
        result = time_limit.call(call.function, call.seconds)
        return time_limit.start(result) if inspect.isawaitable(result) else result

    def finish(deadline: float, result: object) -> object:
        if isinstance(result, Future):
            return time_limit.wait(result, deadline - time.monotonic())
        return result

    with contained():  # async calls also run between ours
        started = [(x, time.monotonic() + x.seconds, x.attempt(partial(start, x))) for x in calls]
        return [call.result(partial(finish, deadline, got)) for call, deadline, got in started]


class Waiting(NamedTuple):
    """An episode's wait for a future. It goes on when that is done, or when no time is left."""

    future: Future[Any]
    seconds_left: Callable[[], float] = lambda: math.inf
    result: Callable[[], object] = lambda: None  # that the episode is then sent
    is_call: bool = False  # of the user's code, which `result` stops if it is still running


class CallThread:
    """One thread for all of an episode's calls, as some objects, like SQLite's, demand."""

    def __init__(self) -> None:
        self._thread: Thread | None = None

    def start(self, call: UserCall) -> Waiting:
        self._thread = self._thread or Thread()
        job = time_limit.Job(call.function, self._thread)
        deadline = time.monotonic() + call.seconds

        def result() -> object:
            if job.future.done():
                return call.result(job.future.result)
            job.stop()
            if not job.task and not job.future.done():  # it still holds the thread
                self.close()
            return call.timed_out()

        return Waiting(job.future, lambda: deadline - time.monotonic(), result, is_call=True)

    def close(self) -> None:
        if self._thread:
            self._thread.close()
        self._thread = None
