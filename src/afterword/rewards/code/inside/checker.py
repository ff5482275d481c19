"""Run a row's tests against a program in another sandbox, and give the verdict.

The program gets the arguments of each call, and can send back only data. So it can neither read
what the tests expect, nor take part in a comparison.
"""

import builtins
import sys
from collections.abc import Iterator
from io import BufferedReader, FileIO

from .values import decoded, encoded, receive, send

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any


class _Broken(BaseException):
    """The tests cannot go on. Their own `except Exception` must not hide that."""


class _Remote:
    """An object that stays in the program. It equals only itself."""

    def __init__(self, program: "_Program", number: int) -> None:
        vars(self).update(_ask=program.ask, _number=number)

    def __call__(self, /, *arguments: object, **keywords: object) -> object:
        return self._ask("call", self, arguments, keywords)

    def __getattr__(self, name: str) -> "Any":
        if name.startswith("__") and name != "__name__":  # a protocol, such as copying
            raise AttributeError(name)
        return self._ask("getattr", self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._ask("setattr", self, name, value)

    def __getitem__(self, key: object) -> object:
        return self._ask("getitem", self, key)

    def __setitem__(self, key: object, value: object) -> None:
        self._ask("setitem", self, key, value)

    def __bool__(self) -> bool:
        return self._ask("bool", self)

    def __len__(self) -> int:
        return self._ask("len", self)

    def __iter__(self) -> Iterator[object]:
        return self._ask("iter", self)

    def __next__(self) -> object:
        return self._ask("next", self)

    def __str__(self) -> str:
        return self._ask("str", self)


class _Program:
    """The tests' end of the pipes to a program."""

    def __init__(self, reader: BufferedReader, writer: FileIO) -> None:
        self._reader, self._writer = reader, writer
        self._remotes: dict[int, _Remote] = {}
        self.fault = ""  # it stands even if the tests catch everything
        self.requests = 0

    def ask(self, operation: str, *operands: "Any") -> "Any":
        """Have the program do one operation; return its result, or raise its error."""
        self.requests += 1
        request = [operation, encoded(operands, self._number)]
        try:
            send(self._writer, request)
            answer = receive(self._reader)
            if "error" not in answer:
                value = decoded(answer["value"], self._remote)
                # Otherwise `f(x) == sorted(x)` could be met by emptying x.
                if operation == "call" and value is None:
                    _copy_back(operands[1], decoded(answer["arguments"], self._remote))
                return value
            error = _error(answer["error"], str(answer["text"]), operation)
        except (EOFError, BrokenPipeError):
            raise self.broken("the program exited before the tests ended") from None
        except Exception as cause:
            raise self.broken(f"the program's answer cannot be read: {cause}") from None
        raise error

    def broken(self, fault: str) -> _Broken:
        self.fault = self.fault or fault
        return _Broken()

    def _remote(self, number: int) -> _Remote:
        return self._remotes.setdefault(number, _Remote(self, number))

    def _number(self, value: object) -> int:
        if not isinstance(value, _Remote):
            raise self.broken(f"the tests cannot pass a {type(value).__name__} to the program")
        return value._number


def check(job: "dict[str, Any]", reader: BufferedReader, writer: FileIO) -> str:
    """Run the tests. Return why they failed, or "" if they passed."""
    program = _Program(reader, writer)
    module = sys.modules["tests"] = type(sys)("tests")
    try:
        _run(job, program, vars(module))
    except BaseException as error:
        return program.fault or _described(error, job["source"])
    return program.fault


def _run(job: "dict[str, Any]", program: _Program, names: dict[str, object]) -> None:
    exec(compile(job["helpers"], "helpers", "exec"), names)
    if "random" in job["source"]:
        import random

        random.seed(0)  # so that a program always gets the same score
    module = program.ask("load")
    for name in job["names"]:
        try:
            names[name] = program.ask("getattr", module, name)
        except AttributeError:
            raise program.broken(f"the program does not define {name}") from None
    names["__name__"] = "__main__"
    before = program.requests
    exec(compile(job["source"], "tests", "exec"), names)
    if program.requests == before and all(isinstance(names[x], _Remote) for x in job["names"]):
        raise program.broken("the tests never called the program")


def _copy_back(arguments: tuple[object, ...], changed: "tuple[Any, ...]") -> None:
    for argument, value in zip(arguments, changed, strict=True):
        if isinstance(argument, list):
            argument[:] = value
        elif isinstance(argument, dict | set):
            argument.clear()
            argument.update(value)


def _error(kinds: list[str], text: str, operation: str) -> Exception:
    """Make an error of the nearest built-in class, so that tests can expect it."""
    for name in kinds:
        kind = getattr(builtins, name, None)
        # Out of place, this one would quietly end a test such as `all(map(f, cases))`.
        if kind is StopIteration and operation != "next":
            continue
        if isinstance(kind, type) and issubclass(kind, Exception):
            # Some classes demand arguments of their own.
            methods = {"__init__": Exception.__init__, "__str__": Exception.__str__}
            return type(kinds[0], (kind,), methods)(text)
    return Exception(text)


def _described(error: BaseException, source: str) -> str:
    """Describe an error, with the last line of the tests that it passed."""
    text, place, trace = str(error), "", error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == "tests":
            line = source.split("\n")[trace.tb_lineno - 1]
            place = f", in `{line.strip()[:200]}`"
        trace = trace.tb_next
    return f"{type(error).__name__}{': ' if text else ''}{text[:200]}{place}"
