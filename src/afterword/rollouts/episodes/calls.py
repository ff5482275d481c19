"""Call an environment or a tool under a time limit, so that a failure is only a result."""

import inspect
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from afterword.rollouts.episodes.failures import is_outage
from afterword.user_code import time_limit
from afterword.user_code.containment import contained
from afterword.user_code.functions import describe


@dataclass(frozen=True)
class Failure:
    """The result of a call that raised, timed out or returned something invalid."""

    reason: str
    error: Exception | None = None  # None if it timed out
    has_crashed: bool = False  # the user's own code raised, and not for an outage


class UserCall(NamedTuple):
    """A call of the user's code, and what checks and converts its result."""

    function: Callable[[], Any]
    check: Callable[[Any], Any]
    tool: str = ""  # the name of a plain tool, which is not tied to its episode's thread


@dataclass
class Caller:
    """The maker of calls, each of which may take `seconds`."""

    name: str  # of what is called, in a `Failure`
    seconds: float

    def run(self, calls: Sequence[UserCall]) -> list[Any]:
        """Run plain calls in turn and async ones together. One that fails gives a `Failure`."""

        def start(call: UserCall) -> Any:
            result = time_limit.call(call.function, self.seconds)
            return time_limit.start(result) if inspect.isawaitable(result) else result

        def finish(call: UserCall, began: float, result: Any) -> Any:
            if isinstance(result, Future):
                left = began + self.seconds - time.monotonic()
                result = self._or_failure(partial(time_limit.wait, result, left))
            return self._checked(call, result)

        with contained():  # async calls also run between ours
            started = [(x, time.monotonic(), self._or_failure(partial(start, x))) for x in calls]
            return [finish(*each) for each in started]

    def result(self, call: UserCall, future: Future[Any]) -> Any:
        """Return what a call that has ended gave."""
        return self._checked(call, self._or_failure(future.result))

    @property
    def timed_out(self) -> Failure:
        return Failure(f"{self.name} timed out after {self.seconds:g} seconds (env_timeout)")

    def _checked(self, call: UserCall, result: Any) -> Any:
        if isinstance(result, Failure):
            return result
        checked = self._or_failure(partial(call.check, result))
        return replace(checked, has_crashed=False) if isinstance(checked, Failure) else checked

    def _or_failure(self, call: Callable[[], Any]) -> Any:
        try:
            with contained():
                return call()
        except time_limit.OutOfTime:
            return self.timed_out
        except Exception as error:
            reason = f"{self.name} raised {describe(error)}"
            return Failure(reason, error, has_crashed=not is_outage(error))
