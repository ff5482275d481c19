"""Run an agent that is a Python function, in this process."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from afterword._support.secrets import masked
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.rollouts.agents.program import Outcome
from afterword.rollouts.agents.variables import turn_off_tracing
from afterword.rollouts.episodes.failures import is_outage
from afterword.user_code.containment import contained, copied
from afterword.user_code.functions import Signature, describe, load_function, name_of
from afterword.user_code.time_limit import Job


class FunctionProgram:
    """A `Program`. Async ones share an event loop, as their clients may; plain ones get threads."""

    at_once = 256

    def __init__(self, source: Any, table: Table) -> None:
        turn_off_tracing()
        self._function = load_function(source, "agent")
        self.name, self._signature = name_of(self._function), Signature(self._function)
        self._signature.check(["base_url", "api_key", *table.columns], self.name, table.name)
        if not all(map(self._signature.takes, ("base_url", "api_key"))):
            raise UsageError(
                f"The agent {self.name} must take base_url and api_key, and give them to its "
                "client. For a program that reads them from the environment, use --agent-command."
            )

    def start(self, base_url: str, api_key: str, row: dict[str, Any]) -> "_Running":
        arguments = self._signature.select(row | {"base_url": base_url, "api_key": api_key})
        return _Running(partial(self._function, **copied(arguments)))


class _Running:
    def __init__(self, function: Callable[[], Any]) -> None:
        self._job = Job(function)
        self.future = self._job.future

    def outcome(self) -> Outcome:
        try:
            with contained():
                value = self.future.result()
        except Exception as error:
            return Outcome(failure=f"raised {describe(error)}", has_crashed=not is_outage(error))
        if value is None:
            return Outcome()
        try:
            if not isinstance(value, str) and math.isfinite(reward := float(value)):
                return Outcome(reward)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
        shown = masked(f"{value!r:.500}")
        return Outcome(failure=f"returned {shown:.60}, which is not a finite number or None")

    def stop(self) -> str:
        self._job.stop()
        return ""
