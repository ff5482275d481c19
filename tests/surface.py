"""Describe the public interface of whichever afterword is imported.

`python tests/surface.py` prints it as JSON. Each release's is kept in tests/releases.
"""

import argparse
import dataclasses
import inspect
import json

import afterword
from afterword.cli.main import build_parser

MODULES = ("objectives", "diagnostics", "conformance", "klpo")


def parameters(function):
    """Each as [name, kind, default]. A default that is not plain data is only said to exist."""
    found = []
    for x in inspect.signature(function).parameters.values():
        is_plain = isinstance(x.default, int | float | str | tuple | None)
        default = "required" if x.default is x.empty else repr(x.default) if is_plain else "some"
        found.append([x.name, x.kind.name, default])
    return found


def members(name, item):
    if inspect.isclass(item):
        has_signature = not issubclass(item, Exception)
        yield name, parameters(item) if has_signature else None
        fields = (
            [x.name for x in dataclasses.fields(item)] if dataclasses.is_dataclass(item) else []
        )
        for key in sorted({*dir(item), *fields} - {*dir(Exception), *dir(tuple)}):
            if not key.startswith("_"):
                member = getattr(item, key, None)
                yield f"{name}.{key}", parameters(member) if inspect.isroutine(member) else None
    else:
        yield name, parameters(item) if inspect.isroutine(item) else None


def names():
    for module in (afterword, *(getattr(afterword, name) for name in MODULES)):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))


def flags():
    """Each with how many values it takes, and the choices that it names."""
    actions = build_parser()._actions
    (commands,) = (x for x in actions if isinstance(x, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            listed = (
                str(action.metavar).strip("{}").split(",") if "{" in str(action.metavar) else []
            )
            for flag in action.option_strings or [action.dest]:
                yield f"{command} {flag}", [action.nargs, list(action.choices or listed)]


if __name__ == "__main__":
    lines = [f"{json.dumps(key)}: {json.dumps(x)}" for key, x in [*names(), *flags()]]
    print("{\n" + ",\n".join(lines) + "\n}")
