"""Read a row's tests, as MBPP, HumanEval or APPS lays them out."""

import ast
import builtins
import importlib
import json
import sys
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from afterword.chat.messages import Json

COLUMNS = ("tests", "test_list", "test", "input_output")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Modules that we may import ourselves, to see what `import *` takes from them.
_STARRED = ("bisect", "collections", "functools", "heapq", "itertools", "math", "string", "typing")
# APPS wraps some results in a list, writes tuples as lists, and puts some functions in a class.
_CALLS = """
import json
function = {function}
for number, (arguments, expected) in enumerate(json.loads({cases!r}), 1):
    result = json.loads(json.dumps(function(*arguments)))
    assert expected in (result, [result]), f"test {{number}} gave {{result!r}}"
"""


class Asserts(NamedTuple):
    """Tests that are Python, and fail by raising an error."""

    source: str
    names: tuple[str, ...]  # that they take from the program
    helpers: str = ""  # the row's own code, which runs before them


class Calls(NamedTuple):
    """Tests that are a function's arguments and results."""

    name: str
    cases: str  # as JSON

    def as_asserts(self, is_method: bool) -> Asserts:
        function = f"Solution().{self.name}" if is_method else self.name
        source = _CALLS.format(function=function, cases=self.cases)
        return Asserts(source, ("Solution" if is_method else self.name,))


class Streams(NamedTuple):
    """Tests that are a script's standard input and output."""

    cases: tuple[tuple[str, str], ...]


Tests = Asserts | Calls | Streams


def tests_of(row: Json) -> Tests:
    """Read a row's tests. Raises ValueError, with what is wrong, if they cannot tell anything."""
    row = {name.lower(): _plain(value) for name, value in row.items()}
    value = next((row[name] for name in COLUMNS if row.get(name)), None)
    if value is None and row.get("inputs"):
        value = row
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):  # a CSV's cell, or APPS's own
            value = json.loads(value)
    if isinstance(value, list) and value and all(isinstance(x, dict) for x in value):
        value = {f"{key}s": [case.get(key) for case in value] for key in ("input", "output")}
    if isinstance(value, dict):
        return _cases(value)
    if not value:
        raise ValueError(f"it has none, in any of the columns {', '.join(COLUMNS)}")
    return _asserts(_text(value), row)


def starter_of(prompt: object) -> str:
    """Return a prompt that is the start of a program, as HumanEval's are; otherwise ""."""
    text = prompt[-1].get("content") if isinstance(prompt, list) else prompt
    return text if isinstance(text, str) and completed(text) else ""


def completed(starter: str) -> str:
    """Return the start of a program as code that runs, or "" if it defines nothing."""
    for source in (starter, f"{starter.rstrip()} pass"):
        with suppress(ValueError):
            if any(isinstance(node, _DEFINITIONS) for node in _parsed(source).body):
                return source
    return ""


def _cases(value: Json) -> Calls | Streams:
    inputs, outputs, name = value.get("inputs"), value.get("outputs"), value.get("fn_name")
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise ValueError("they need the lists `inputs` and `outputs`")
    if not inputs or len(inputs) != len(outputs):
        raise ValueError(f"they have {len(inputs)} inputs and {len(outputs)} outputs")
    if not name:
        return Streams(tuple(zip(map(_text, inputs), map(_text, outputs), strict=True)))
    if not (str(name).isidentifier() and all(isinstance(x, list) for x in inputs)):
        raise ValueError("fn_name must be a name, and each input a list of its arguments")
    return Calls(name, json.dumps(list(zip(inputs, outputs, strict=True))))


def _asserts(source: str, row: Json) -> Asserts:
    setup = (_text(row[x]) for x in ("test_imports", "test_setup_code") if row.get(x))
    source = "\n".join([*setup, source]).replace("\r\n", "\n").replace("\r", "\n")
    helpers = completed(starter_of(row.get("prompt")))
    given = [node.name for node in _parsed(helpers).body if isinstance(node, _DEFINITIONS)]
    entry = row.get("entry_point") or (given[-1] if given else "")
    if entry and not str(entry).isidentifier():
        raise ValueError(f"entry_point is {entry!r:.40}, and must be a function's name")
    source += _missing_calls(_parsed(source), entry)
    tree = _parsed(source)
    nodes = list(ast.walk(tree))
    if not any(isinstance(node, ast.Assert | ast.Raise) for node in nodes):
        raise ValueError("they have no assert")
    free = _used(tree) - _bound(tree) - _bound(_parsed(helpers))
    # The program must not supply the `abs` or `math.isclose` that judges it.
    parents = [node.value for node in nodes if isinstance(node, ast.Attribute)]
    owners = {node.id for node in parents if isinstance(node, ast.Name)}
    modules = (free & owners & sys.stdlib_module_names) - {entry}
    names = (free - modules - vars(builtins).keys()) | ({entry} if entry else set())
    imports = "".join(f"import {module}\n" for module in sorted(modules))
    return Asserts(imports + source, tuple(sorted(names)) or _first_called(nodes), helpers)


def _missing_calls(tree: ast.Module, entry: str) -> str:
    """Write the calls of `check` and of `test_` functions, which would otherwise test nothing."""
    calls, used = "", _used(tree)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name not in used:
            if node.name == "check" and node.args.args:
                if not entry:
                    raise ValueError("`check` needs the column entry_point")
                calls += f"\ncheck({entry})"
            elif node.name == "check" or node.name.startswith("test"):
                calls += f"\n{node.name}()"
    return calls


def _first_called(nodes: list[ast.AST]) -> tuple[str]:
    """Name the function under test where it has a built-in's name, as some of MBPP's do."""
    calls = [node.func for node in nodes if isinstance(node, ast.Call)]
    names = {function.id for function in calls if isinstance(function, ast.Name)}
    if len(names) != 1 or not names <= vars(builtins).keys():
        raise ValueError("they name nothing of the program's; give the column entry_point")
    return (names.pop(),)


def _used(tree: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)}


def _bound(tree: ast.AST) -> set[str]:
    """Collect the names that code gives a value to, in any of its scopes."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler)) and node.name:
            names.add(node.name)
        elif isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            if node.module not in _STARRED:
                raise ValueError(f"`from {node.module} import *` hides whose names they use")
            names.update(x for x in dir(importlib.import_module(node.module)) if x[0] != "_")
    return names


def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
            return ast.parse(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"they are not Python: {error}") from None


def _text(value: object) -> str:
    lines: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str) for line in lines):
        raise ValueError(f"{value!r:.40} is not text, or a list of lines")
    return "\n".join(lines)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
