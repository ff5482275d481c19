"""Call many instances of a user's environment under a time limit, and check what they return."""

import inspect
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from afterword.data.cells import checked_text
from afterword.data.messages import checked_messages
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.user_code import time_limit
from afterword.user_code.containment import contained, copied
from afterword.user_code.functions import Signature, describe, load_function, name_of


@dataclass(frozen=True)
class Step:
    """An environment's reply to one action. A tuple or a dict of these fields does as well."""

    observation: str | list[dict[str, Any]] = ""  # added to the context
    reward: float = 0.0  # added to the episode's
    done: bool = False
    context: str | list[dict[str, Any]] | None = None  # replaces the whole context


@dataclass(frozen=True)
class Failure:
    """The result of an environment call that raised, timed out or returned something invalid."""

    reason: str


class Call(NamedTuple):
    """A call of the user's code, and what checks and converts its result."""

    function: Callable[[], Any]
    check: Callable[[Any], Any]


class Environments:
    """A user's environment class, whose instances are called under a time limit."""

    def __init__(self, source: Any, table: Table, seconds: float) -> None:
        kind: Any = load_function(source, "environment")
        self.kind: Any = kind
        self.name, self.seconds = name_of(self.kind), seconds
        if not all(callable(getattr(self.kind, method, None)) for method in ("reset", "step")):
            raise UsageError(f"The environment {self.name} must be a class with reset and step.")
        self._reset = Signature(partial(kind.reset, None))
        self._reset.check(table.columns, f"{self.name}.reset", table.name)

    def reset(self, row: dict[str, Any]) -> Call:
        """Prepare to make an instance and reset it. That gives it and its first prompt.

        A prompt of None means the row's own.
        """
        made: list[Any] = []

        def begin() -> Any:
            made.append(self.kind())
            return made[0].reset(**copied(self._reset.select(row)))

        return Call(begin, lambda prompt: (made[0], _checked_prompt(prompt)))

    def step(self, environment: Any, action: str) -> Call:
        """Prepare to give an instance its action. That gives a `Step`."""
        return Call(lambda: environment.step(action), _checked_step)

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Run plain calls in turn and async ones together. One that fails gives a `Failure`."""

        def start(call: Call) -> Any:
            result = time_limit.call(call.function, self.seconds)
            return time_limit.start(result) if inspect.isawaitable(result) else result

        def finish(call: Call, began: float, result: Any) -> Any:
            if isinstance(result, Future):
                result = time_limit.wait(result, began + self.seconds - time.monotonic())
            return result if isinstance(result, Failure) else call.check(result)

        with contained():  # async calls also run between ours
            started = [(x, time.monotonic(), self._or_failure(partial(start, x))) for x in calls]
            return [self._or_failure(partial(finish, *each)) for each in started]

    def start(self, call: Call, thread: time_limit.Thread) -> Future[Any]:
        """Begin a call on a thread. An async one goes from there to the event loop."""

        def run() -> Any:
            if inspect.isawaitable(result := call.function()):
                return time_limit.wait(time_limit.start(result), self.seconds)
            return result

        return thread.submit(run)

    def result(self, call: Call, future: Future[Any]) -> Any:
        """Return what a started call gave. If it is not done, it has timed out."""
        return self._or_failure(lambda: call.check(time_limit.wait(future, 0)))

    def _or_failure(self, call: Callable[[], Any]) -> Any:
        try:
            with contained():
                return call()
        except time_limit.OutOfTime:
            return Failure(f"{self.name} timed out after {self.seconds:g} seconds (env_timeout)")
        except Exception as error:
            return Failure(f"{self.name} raised {describe(error)}")


def _checked_prompt(value: Any) -> Any:
    """Check and copy text or messages, since an environment may go on changing its own."""
    if value is not None and not isinstance(value, str):
        value = checked_messages(copied(value), "Its text")
    checked_text(json.dumps(value, ensure_ascii=False, default=str), "Its text")
    return value


def _checked_step(value: Any) -> Step:
    if not isinstance(value, Step | tuple | Mapping):
        raise TypeError(f"step must return (observation, reward, done); found {value!r:.40}")
    if not isinstance(value, Step):
        value = Step(**value) if isinstance(value, Mapping) else Step(*value)
    if not (isinstance(value.reward, Real) and math.isfinite(value.reward)):
        raise ValueError(f"step's reward must be a finite number; found {value.reward!r:.40}")
    return Step(
        _checked_prompt(value.observation) or "",
        float(value.reward),
        bool(value.done),
        _checked_prompt(value.context),
    )
