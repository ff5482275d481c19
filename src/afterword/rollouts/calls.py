"""Call an environment or a tool under a time limit, so that a failure is only a result."""

import inspect
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from afterword.user_code import time_limit
from afterword.user_code.containment import contained
from afterword.user_code.functions import describe


@dataclass(frozen=True)
class Failure:
    """The result of a call that raised, timed out or returned something invalid."""

    reason: str
    error: Exception | None = None  # None if it timed out
    has_crashed: bool = False  # the user's code raised, as opposed to our check of its result


class Call(NamedTuple):
    """A call of the user's code, and what checks and converts its result."""

    function: Callable[[], Any]
    check: Callable[[Any], Any]


@dataclass
class Caller:
    """The maker of calls, each of which may take `seconds`."""

    name: str  # of what is called, in a `Failure`
    seconds: float

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Run plain calls in turn and async ones together. One that fails gives a `Failure`."""

        def start(call: Call) -> Any:
            result = time_limit.call(call.function, self.seconds)
            return time_limit.start(result) if inspect.isawaitable(result) else result

        def finish(call: Call, began: float, result: Any) -> Any:
            if isinstance(result, Future):
                result = time_limit.wait(result, began + self.seconds - time.monotonic())
            return result

        with contained():  # async calls also run between ours
            started = [(x, time.monotonic(), self._or_failure(partial(start, x))) for x in calls]
            return [self._checked(x[0], self._or_failure(partial(finish, *x))) for x in started]

    def start(self, call: Call, thread: time_limit.Thread) -> Future[Any]:
        """Begin a call on a thread. An async one goes from there to the event loop."""

        def run() -> Any:
            if inspect.isawaitable(result := call.function()):
                return time_limit.wait(time_limit.start(result), self.seconds)
            return result

        return thread.submit(run)

    def result(self, call: Call, future: Future[Any]) -> Any:
        """Return what a started call gave. If it is not done, it has timed out."""
        return self._checked(call, self._or_failure(partial(time_limit.wait, future, 0)))

    def _checked(self, call: Call, result: Any) -> Any:
        if isinstance(result, Failure):
            return result
        checked = self._or_failure(partial(call.check, result))
        return replace(checked, has_crashed=False) if isinstance(checked, Failure) else checked

    def _or_failure(self, call: Callable[[], Any]) -> Any:
        try:
            with contained():
                return call()
        except time_limit.OutOfTime:
            return Failure(f"{self.name} timed out after {self.seconds:g} seconds (env_timeout)")
        except Exception as error:
            return Failure(f"{self.name} raised {describe(error)}", error, has_crashed=True)
