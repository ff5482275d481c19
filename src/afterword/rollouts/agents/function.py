"""Run an agent that is a Python function, in this process."""

import ctypes
import inspect
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import Any

from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.rollouts.agents.program import Outcome
from afterword.user_code import time_limit
from afterword.user_code.containment import contained, copied
from afterword.user_code.functions import Signature, describe, load_function, name_of


class Function:
    """A `Program`. Async ones share an event loop, as their clients may; plain ones get threads."""

    at_once = 256

    def __init__(self, source: Any, table: Table) -> None:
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
        self._thread_id: int | None = None  # while a thread is inside the function
        self._task: Future[Any] | None = None
        if inspect.iscoroutinefunction(function):
            self.future = self._task = time_limit.start(function())
        else:
            with closing(time_limit.Thread()) as thread:
                self.future = thread.submit(partial(self._on_thread, function))

    def outcome(self) -> Outcome:
        try:
            with contained():
                value = self.future.result()
        except Exception as error:
            return Outcome(failure=f"raised {describe(error)}", has_crashed=True)
        if value is None:
            return Outcome()
        try:
            if not isinstance(value, str) and math.isfinite(reward := float(value)):
                return Outcome(reward)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
        return Outcome(failure=f"returned {value!r:.60}, which is not a finite number or None")

    def stop(self) -> str:
        if self._task:
            self._task.cancel()
        elif thread_id := self._thread_id:
            # A thread cannot be killed. This raises in it, once it next runs a line of Python.
            error = ctypes.py_object(time_limit.OutOfTime)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), error)
        return ""

    def _on_thread(self, function: Callable[[], Any]) -> Any:
        self._thread_id = threading.get_ident()
        try:
            result = function()
        finally:
            self._thread_id = None
        if inspect.isawaitable(result):
            self._task = time_limit.start(result)
            return self._task.result()
        return result
