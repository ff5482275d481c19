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
from typing import Any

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


class Environments:
    """A user's environment class, whose instances are reset and stepped as a batch."""

    def __init__(self, source: Any, table: Table, seconds: float) -> None:
        kind: Any = load_function(source, "environment")
        self.kind = kind
        self.name, self.seconds = name_of(self.kind), seconds
        if not all(callable(getattr(self.kind, method, None)) for method in ("reset", "step")):
            raise UsageError(f"The environment {self.name} must be a class with reset and step.")
        self._reset = Signature(partial(kind.reset, None))
        self._reset.check(table.columns, f"{self.name}.reset", table.name)

    def reset(self, rows: Sequence[dict[str, Any]]) -> list[tuple[Any, Any]]:
        """Make and reset an environment for each row; return each with its first prompt.

        A prompt of None means the row's own.
        """
        made: list[Any] = [None] * len(rows)

        def begin(index: int) -> Any:
            made[index] = self.kind()
            return made[index].reset(**copied(self._reset.select(rows[index])))

        prompts = self._all([partial(begin, index) for index in range(len(rows))], _checked_prompt)
        return list(zip(made, prompts, strict=True))

    def step(self, environments: Sequence[Any], actions: Sequence[str]) -> list[Step | Failure]:
        """Give each environment its action, and return the checked results."""
        calls = [partial(env.step, text) for env, text in zip(environments, actions, strict=True)]
        return self._all(calls, _checked_step)

    def _all(self, calls: Sequence[Callable[[], Any]], check: Callable[[Any], Any]) -> list[Any]:
        """Run plain calls in turn and async ones together. One that fails gives a `Failure`."""

        def start(call: Callable[[], Any]) -> Any:
            result = time_limit.call(call, self.seconds)
            return time_limit.start(result) if inspect.isawaitable(result) else result

        def finish(began: float, result: Any) -> Any:
            if isinstance(result, Future):
                result = time_limit.wait(result, began + self.seconds - time.monotonic())
            return result if isinstance(result, Failure) else check(result)

        with contained():  # async calls also run between ours
            started = [(time.monotonic(), self._or_failure(partial(start, x))) for x in calls]
            return [self._or_failure(partial(finish, *pair)) for pair in started]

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
