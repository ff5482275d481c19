"""Run an agent that is a Python function, in this process."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from afterword._support.secrets import masked
from afterword.chat.messages import Json
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.rollouts.agents.variables import turn_off_tracing
from afterword.rollouts.episodes.failures import Failure
from afterword.user_code.containment import contained, copied
from afterword.user_code.functions import Signature, load_function, name_of
from afterword.user_code.time_limit import Job


class FunctionProgram:
    """A `Program`. Async ones share an event loop, as their clients may; plain ones get threads."""

    at_once = 256

    def __init__(self, source: object, table: Table) -> None:
        turn_off_tracing()
        self._function = load_function(source, "agent")
        self.name, self._signature = name_of(self._function), Signature(self._function)
        self._signature.check(["base_url", "api_key", *table.columns], self.name, table.name)
        if not all(map(self._signature.takes, ("base_url", "api_key"))):
            raise UsageError(
                f"The agent {self.name} must take base_url and api_key, and give them to its "
                "client. For a program that reads them from the environment, use --agent-command."
            )

    def start(self, base_url: str, api_key: str, row: Json) -> "_Running":
        arguments = self._signature.select(row | {"base_url": base_url, "api_key": api_key})
        return _Running(self.name, partial(self._function, **copied(arguments)))


class _Running:
    def __init__(self, name: str, function: Callable[[], object]) -> None:
        self._name = name
        self._job = Job(function)
        self.future = self._job.future

    def outcome(self) -> float | Failure | None:
        try:
            with contained():
                value = self.future.result()
        except Exception as error:
            return Failure.raised(self._name, error)
        if value is None:
            return None
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if not isinstance(value, str) and math.isfinite(float(value)):
                return float(value)
        shown = masked(f"{value!r:.500}")
        return Failure(f"{self._name} returned {shown:.60}, which is not a finite number or None")

    def stop(self) -> str:
        self._job.stop()
        return ""
