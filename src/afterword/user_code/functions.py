"""Find a user's function by name, and describe what it raised."""

import importlib
import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from afterword._support.secrets import masked
from afterword.errors import UsageError, suggestion
from afterword.user_code import files
from afterword.user_code.containment import LIBRARIES, Escaped, contained

_MOST_CHARACTERS = 4000  # of an error's message


def load_function(source: object, role: str) -> Callable[..., Any]:
    """Import the function that FILE.py:NAME or MODULE:NAME names; return a live one as it is."""
    if callable(source):
        return source
    where, _, name = str(source).rpartition(":")
    if not where or not name:
        raise UsageError(f"The {role} {source!r} must be FILE.py:NAME or MODULE:NAME.")
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise UsageError(f"The {role} file {where} does not exist.")
    try:
        with contained():
            module = _import(where)
    except Exception as error:
        raise UsageError(f"Cannot import {where} for the {role}: {describe(error)}") from error
    function = getattr(module, name, None)
    if not callable(function):
        known = [key for key, value in vars(module).items() if callable(value)]
        raise UsageError(f"{where} has no function {name!r}. {suggestion(name, known)}")
    return function


def name_of(function: object) -> str:
    function = getattr(function, "func", function)  # a functools.partial
    return getattr(function, "__name__", type(function).__name__)


def describe(error: BaseException) -> str:
    """Describe an error in one line, with the last place in the user's code that it passed."""
    if isinstance(error, Escaped) and error.__cause__:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    # Code from `exec` is in "<string>"; a function that was sent to a worker, in "<dynamic-code>".
    others = (*LIBRARIES, "<string>", "<frozen")
    own = [frame for frame in frames if not frame.filename.startswith(others)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    # Masked before the last cut, which could leave half of a key.
    text = masked(files.readable(str(error)[: 2 * _MOST_CHARACTERS]))[:_MOST_CHARACTERS]
    return f"{type(error).__name__}{': ' if text else ''}{text}{place}"


class Signature:
    """The keywords that a function takes, so that it is passed only those."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def select(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Keep the offered arguments that it takes. Names match in any case, as columns do."""
        spelling = {name.lower(): name for name in self.names if name not in offered}
        renamed = {spelling.get(key.lower(), key): value for key, value in offered.items()}
        return {key: value for key, value in renamed.items() if self.takes(key)}

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.names

    def missing(self, offered: list[str]) -> list[str]:
        """List the required arguments that are not offered."""
        known = {name.lower() for name in offered}
        return [name for name in self.required if name.lower() not in known]

    def check(self, offered: list[str], function_name: str, table_name: str) -> None:
        """Refuse a function that requires an argument which a table does not offer."""
        missing = self.missing(offered)
        if missing:
            raise UsageError(
                f"{function_name} needs the argument {missing[0]!r}, which is not a column of "
                f"{table_name}. It can take: {', '.join(offered)}."
            )


def _import(where: str) -> ModuleType:
    if where.endswith(".py"):
        return files.import_file(Path(where).expanduser().resolve())
    files.search(Path.cwd())
    return importlib.import_module(where)
