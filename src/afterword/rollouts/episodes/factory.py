"""The instances that one of TRL's environment factories makes. Their methods are tools."""

import inspect
import math
from collections.abc import Callable
from numbers import Real
from queue import Empty, SimpleQueue
from typing import Any

from afterword.chat.messages import Message, normalised
from afterword.chat.pictures.parts import as_parts
from afterword.errors import UsageError
from afterword.rollouts.episodes.tool_caller import Functions
from afterword.rollouts.episodes.tools import schema_of
from afterword.user_code.containment import contained
from afterword.user_code.functions import Signature, describe, load_function, name_of


class Factory:
    """A pool of instances. As in TRL, one is made once, and is reset for episode after episode."""

    def __init__(self, source: object, shared: Functions) -> None:
        """`shared` are the tools that every episode gets, beside an instance's methods."""
        self._make: Callable[[], Any] = load_function(source, "environment_factory")
        try:
            with contained():
                example = self._make()
        except Exception as error:
            raise UsageError(
                f"The environment_factory {name_of(self._make)} raised {describe(error)}"
            ) from error
        self.name = type(example).__name__
        # Listed on the class, so that no property is run.
        methods = [name for name, _ in inspect.getmembers(type(example), inspect.isfunction)]
        if "reset" not in methods:
            raise UsageError(f"The environment {self.name} needs a method `reset`.")
        self.pays = "get_reward" in methods
        self.reset = Signature(example.reset)
        self._shared = shared
        self._methods = [x for x in methods if x not in ("reset", "get_reward") and x[0] != "_"]
        for name in shared.keys() & self._methods:
            raise UsageError(f"Both a tool and a method of {self.name} are named {name}.")
        self.schemas = list(map(schema_of, self.functions(example).values()))
        self._idle: SimpleQueue[Any] = SimpleQueue()
        self._idle.put(example)

    def functions(self, instance: object) -> Functions:
        return self._shared | {name: getattr(instance, name) for name in self._methods}

    def take(self) -> Any:
        try:
            return self._idle.get_nowait()
        except Empty:
            pass
        return self._make()

    def give_back(self, instance: object) -> None:
        self._idle.put(instance)


def text_of(value: object) -> str | None:
    """Join a list of content blocks that are all text. Return None for anything else."""
    if not isinstance(value, list):
        return None
    if not all(isinstance(block, dict) and block.get("type") == "text" for block in value):
        return None
    return "".join(block["text"] for block in value) if value else None


def checked_observation(value: object) -> Message:
    """Return what `reset` gave as a message's content, with any pictures."""
    parts = as_parts(value)
    if parts:
        (message,) = normalised([{"role": "user", "content": parts}], "What reset returned")
        return {"content": message["content"], "pictures": message["pictures"]}
    text = "" if value is None else value if isinstance(value, str) else text_of(value)
    if text is None:
        raise TypeError(f"reset must return text, parts or None; found {value!r:.40}")
    return {"content": text.encode(errors="replace").decode()}


def checked_reward(value: Any) -> float | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None:
        return None
    if not (isinstance(value, Real) and math.isfinite(value)):
        raise ValueError(f"get_reward must return a finite number; found {value!r:.40}")
    return float(value)
