"""Write afterword/keywords.py from the settings' classes."""

import pathlib
import subprocess
import sys
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import pydantic

from afterword.inference.settings import EvalSettings, ExportSettings, GenerateSettings
from afterword.methods.klpo.settings import CollectSettings
from afterword.methods.registry import ALGORITHMS
from afterword.settings.base import Settings
from afterword.settings.engine import EngineSettings
from afterword.settings.model import ModelSettings

FILE = pathlib.Path(__file__).parents[1] / "src/afterword/keywords.py"
HEADER = '''"""The keywords of the public functions, for editors and type checkers.

Made by docs/make_keywords.py from the settings' classes, which say what each one means.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Literal, TypedDict
'''
# Each with its function, its settings, and the keywords that the function names itself.
CLASSES = {
    "ModelKeywords": ("load", [ModelSettings], {"model"}),
    "EngineKeywords": ("Engine", [EngineSettings], {"model"}),
    "GenerateKeywords": ("generate", [GenerateSettings], set()),
    "EvalKeywords": ("evaluate", [EvalSettings], set()),
    "CollectKeywords": ("collect", [CollectSettings], set()),
    "TrainKeywords": ("train", [x.settings for x in ALGORITHMS.values()], {"dry_run"}),
    "ExportKeywords": ("export", [ExportSettings], {"model"}),
}


def accepted(kind):
    """List the types that a caller may give for an annotation."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        is_json = any(isinstance(x, pydantic.Json) for x in arguments[1:])
        return ["str"] if is_json else accepted(arguments[0])
    if origin in (Union, UnionType):
        return [name for argument in arguments for name in accepted(argument)]
    if origin is Literal:
        return [f"Literal[{', '.join(map(repr, arguments))}]"]
    if origin is list:
        items = accepted(arguments[0])
        return [*items, f"Sequence[{union(items)}]"]
    if origin is tuple:
        return [f"Sequence[{union(accepted(arguments[0]))}]"]
    if origin is dict or (isinstance(kind, type) and issubclass(kind, Settings)):
        return ["Mapping[str, object]"]
    special = {Any: ["object"], NoneType: [], pathlib.Path: ["str", "PathLike[str]"]}
    return special.get(kind, [kind.__name__])


def union(names):
    return "object" if "object" in names else " | ".join(dict.fromkeys(names))


def keywords(classes, left_out):
    found = {}
    for settings in classes:
        for name, setting in settings.fields().items():
            found.setdefault(name, []).extend(accepted(setting.field.annotation))
    return {name: union([*x, "None"]) for name, x in found.items() if name not in left_out}


def source():
    lines, made = [HEADER], {}
    for name, (function, classes, left_out) in CLASSES.items():
        own = made[name] = keywords(classes, left_out)
        bases = [x for x in made if x != name and made[x].items() <= own.items()]
        base = max(bases, key=lambda x: len(made[x]), default="TypedDict")
        lines += [f"class {name}({base}, total=False):", f'    """The keywords of `{function}`."""']
        lines += [f"    {key}: {x}" for key, x in own.items() if key not in made.get(base, {})]
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", FILE]
    return subprocess.check_output(command, input="\n".join(lines), text=True)


if __name__ == "__main__":
    FILE.write_text(source(), encoding="utf-8")
