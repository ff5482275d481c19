"""The errors whose message is written for the user."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake in a setting, file or function. The message names the cause and the cure."""


class RunError(RuntimeError):
    """A run that started well and cannot go on. Its last checkpoint is whole."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of an error message: the nearest known name, or else all of them."""
    known = list(known)
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(known)}."
