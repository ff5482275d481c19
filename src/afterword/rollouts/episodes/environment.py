"""Adapt a user's environment, ours or Gymnasium's in style, and check what it returns."""

import inspect
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from afterword._support.cells import checked_text
from afterword.chat.codec import Text
from afterword.chat.messages import Json, checked_messages
from afterword.chat.pictures.parts import as_parts, opened, with_pictures_read
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.rollouts.episodes.calls import UserCall, run_calls
from afterword.user_code.containment import contained, copied
from afterword.user_code.functions import Signature, describe, load_function, name_of


@dataclass(frozen=True)
class Step:
    """An environment's reply to one action. A tuple or a dict of these fields does as well."""

    observation: Text = ""  # added to the context; a picture, or a list of parts, does as well
    reward: float = 0.0  # added to the episode's
    done: bool = False
    context: Text | None = None  # replaces the whole context


class Truncated(Step):
    """A step after which the environment ended the episode at a limit of its own."""


class Environments:
    """A user's environment class, or a function that makes instances."""

    def __init__(self, source: object, table: Table, seconds: float) -> None:
        self.make = load_function(source, "environment")
        self.name = name_of(self.make)
        self._call = partial(UserCall, self.name, seconds)
        is_class = inspect.isclass(self.make)
        kind: Any = self.make if is_class else type(self._example())
        if not all(callable(getattr(kind, method, None)) for method in ("reset", "step")):
            raise self._refusal()
        reset = partial(kind.reset, None)
        self._reset = Signature(reset)
        self._reset.check(table.columns, f"{self.name}.reset", table.name)
        self._reset.takes_any &= is_class  # a wrapper would hand columns on to what takes none
        seed = inspect.signature(reset).parameters.get("seed")
        self._wants_seed = seed is not None and seed.default is None

    def reset(self, row: Json, seed: int, made: list[Any]) -> UserCall:
        """Prepare to make an instance and reset it. That gives its first prompt.

        A prompt of None means the row's own. `seed` is for a `reset` that takes one, as
        Gymnasium's does, where the row has none. The instance is put in `made`,
        even if its `reset` fails.
        """
        arguments = ({"seed": seed} if self._wants_seed else {}) | self._reset.select(row)

        def begin() -> object:
            made.append(self.make())
            return made[0].reset(**copied(opened(arguments)))

        def check(value: object) -> Text | None:
            if isinstance(value, tuple) and len(value) == 2:
                value = _followed(row["prompt"], _observation(*value))
            return _checked_prompt(value)

        return self._call(begin, check)

    def step(self, environment: Any, action: str) -> UserCall:
        """Prepare to give an instance its action. That gives a `Step`."""
        return self._call(lambda: environment.step(action), _checked_step)

    def close(self, made: list[Any]) -> UserCall:
        """Prepare to close the instance in `made`, if there is one and it has a `close`."""

        def close() -> object:
            return made[0].close() if made and hasattr(made[0], "close") else None

        return self._call(close, lambda _: None)

    def _example(self) -> object:
        """Make an instance, only to see its class, and close it."""
        try:
            with contained():
                example = self.make()
        except Exception as error:
            raise self._refusal(f" It raised {describe(error)}") from error
        run_calls([self.close([example])])  # it may well fail, as it was never reset
        return example

    def _refusal(self, more: str = "") -> UsageError:
        return UsageError(
            f"The environment {self.name} must be a class with reset and step, or a function "
            f"that returns an instance of one.{more}"
        )


def _observation(observation: object, info: object) -> str:
    """Read a Gymnasium-style observation. gem's games keep their board in the info's `suffix`."""
    if not isinstance(observation, str):
        raise TypeError(f"an observation must be text; found {observation!r:.40}")
    suffix = info.get("suffix") if isinstance(info, Mapping) else None
    return f"{observation.rstrip()}\n{suffix}" if suffix else observation


def _followed(prompt: Text, observation: str) -> Text:
    """Put the first observation after a row's prompt."""
    if isinstance(prompt, str):
        return f"{prompt}\n\n{observation}"
    *earlier, last = prompt
    if last["role"] == "user" and isinstance(last["content"], str):
        return [*earlier, last | {"content": _followed(last["content"], observation)}]
    return [*prompt, {"role": "user", "content": observation}]


def _checked_prompt(value: object) -> Text | None:
    """Check and copy text or messages, since an environment may go on changing its own."""
    parts = as_parts(value)
    if parts:
        value = [{"role": "user", "content": parts}]
    if value is not None and not isinstance(value, str):
        value = with_pictures_read(checked_messages(copied(value), "Its text"), "Its text")
    checked_text(json.dumps(value, ensure_ascii=False, default=str), "Its text")
    return value


def _checked_step(value: object) -> Step:
    if not isinstance(value, Step | tuple | Mapping):
        raise TypeError(f"step must return (observation, reward, done); found {value!r:.40}")
    if isinstance(value, tuple) and len(value) == 5:
        observation, reward, terminated, truncated, info = value
        kind = Truncated if truncated else Step
        value = kind(_observation(observation, info), reward, terminated or truncated)
    elif not isinstance(value, Step):
        value = Step(**value) if isinstance(value, Mapping) else Step(*value)
    if not (isinstance(value.reward, Real) and math.isfinite(value.reward)):
        raise ValueError(f"step's reward must be a finite number; found {value.reward!r:.40}")
    return (Truncated if isinstance(value, Truncated) else Step)(
        _checked_prompt(value.observation) or "",
        float(value.reward),
        bool(value.done),
        _checked_prompt(value.context),
    )
