"""Make the tool calls of a reply, and word their results and errors for the model."""

import inspect
import json
import logging
from collections.abc import Callable, Generator
from functools import partial

from afterword._support.secrets import without_known
from afterword.chat.messages import Json, Message, normalised
from afterword.chat.pictures.parts import as_parts
from afterword.rollouts.episodes.calls import UserCall
from afterword.rollouts.episodes.failures import Failure
from afterword.rollouts.episodes.way import Way
from afterword.user_code.containment import Escaped, copied

log = logging.getLogger(__name__)

Functions = dict[str, Callable[..., object]]


class ToolCaller(Way):
    """The base of the ways whose replies call a user's functions, each for at most `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._late: set[str] = set()  # the tools that have been named for timing out

    def _results(
        self, reply: Message, error: str, functions: Functions
    ) -> Generator[UserCall, Message | Failure, tuple[list[Message], int]]:
        """Make a reply's calls in turn; return a tool message for each, and how many failed."""
        if error:
            return [{"role": "tool", "content": f"Error: the call is malformed: {error}"}], 0
        messages, failures = [], 0
        for call in reply["tool_calls"]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            result = yield self._call(functions, name, copied(arguments))
            if isinstance(result, Failure):
                failures += 1
                result = self._as_message(self._error(name, result))
            messages.append({"role": "tool", "tool_call_id": call["id"], "name": name} | result)
        return messages, failures

    def _call(self, functions: Functions, name: str, arguments: Json) -> UserCall:
        def refuse(**_: object) -> None:
            raise LookupError(f"no tool is named {name}. Use {', '.join(functions)}.")

        function = partial(functions.get(name, refuse), **arguments)
        plain_tool = "" if inspect.iscoroutinefunction(function) else name
        return UserCall("The tool", self._seconds, function, self._as_message, plain_tool)

    def _as_message(self, result: object) -> Message:
        """Write a result as the content of a tool's message, with any pictures."""
        parts = as_parts(result)
        if parts is None:
            return {"content": self._as_text(result)}
        return normalised([{"role": "tool", "content": parts}], "The result")[0]

    def _as_text(self, result: object) -> str:
        """Write a result for the model: dicts and lists as JSON, and nothing that UTF-8 lacks."""
        if isinstance(result, dict | list):
            result = json.dumps(result, ensure_ascii=False, default=str)
        return str(result).encode(errors="replace").decode()

    def _worded(self, error: BaseException | None) -> str:
        """Tell the model of an error, or with None of a timeout."""
        if error is None:
            return "Error: the tool timed out."
        return f"Error: {type(error).__name__}: {error}"

    def _error(self, name: str, failure: Failure) -> str:
        """Describe a failure for the model, without the paths and settings that a warning names."""
        error = failure.error.__cause__ if isinstance(failure.error, Escaped) else failure.error
        if error is None and name not in self._late:
            self._late.add(name)
            log.warning(
                "The tool %s timed out after %g seconds (env_timeout). The model is told so, and "
                "tools/failed counts such calls.",
                name,
                self._seconds,
            )
        return without_known(self._worded(error))  # as in a request's URL
