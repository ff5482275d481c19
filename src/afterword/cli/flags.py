"""Make flags from the settings' classes. Values stay text here; the classes convert and check."""

import argparse
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from afterword.errors import UsageError, suggestion
from afterword.settings.base import Setting, Settings
from afterword.settings.online import OnlineSettings
from afterword.settings.other_trainers import ADVICE, OTHER_NAMES
from afterword.settings.sources import Files

_FIRST = "Model, Data, Prompts, Reward, Judge, Episodes, Run, Online training, Sampling"
_EMPTIED = {"system_prompt": ("", "the system prompt"), "stop": ([], "the stop strings")}


class _Once(argparse.Action):
    """Store a flag's value, and refuse a second one that differs."""

    def __call__(self, parser: Any, space: Namespace, values: object, _: str | None = None) -> None:
        if parser.values_given.setdefault(self.dest, values) != values:
            # Without the values, since one may be a key.
            parser.error(f"{self.option_strings[0]} is given twice, and takes one value. Keep one")
        setattr(space, self.dest, values)


class _Switch(argparse.BooleanOptionalAction):
    """A flag and its --no- form, of which only one may be given."""

    def __call__(self, parser: Any, space: Namespace, _: object, given: str | None = None) -> None:
        if parser.values_given.setdefault(self.dest, given) != given:
            parser.error(f"{' and '.join(self.option_strings)} are both given. Keep one")
        super().__call__(parser, space, None, given)


class _Without(argparse.Action):
    """A flag that empties a setting, and so does not go with the flag that fills it."""

    def __call__(self, parser: Any, space: Namespace, _: object, given: str | None = None) -> None:
        if vars(space).get(self.dest):
            parser.error(f"{flag(self.dest)} and {given} are both given. Keep one")
        parser.values_given[self.dest] = self.const
        setattr(space, self.dest, self.const)


class _MoreFiles(argparse.Action):
    """Collect the names of data files, from one flag or from several."""

    def __call__(self, parser: object, space: Namespace, names: Any, _: str | None = None) -> None:
        setattr(space, self.dest, Files([*vars(space).get(self.dest, []), *names]))


class Parser(argparse.ArgumentParser):
    """An argument parser that raises UsageError, and suggests the flag that was meant."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a new flag begins the same way.
        super().__init__(allow_abbrev=False, **options)
        self.register("action", None, _Once)  # in place of argparse's, with which the last wins
        self.values_given: dict[str, object] = {}

    def parse_known_args(self, *arguments: Any, **options: Any) -> Any:
        self.values_given = {}
        parsed, rest = super().parse_known_args(*arguments, **options)
        if rest and rest[0].startswith("-"):
            given = rest[0].partition("=")[0]
            name = given.lstrip("-").replace("-", "_")
            hint = suggestion(flag(OTHER_NAMES.get(name, name)), self._option_string_actions)
            self.error(f"unknown flag {given}. {ADVICE.get(name, hint)}")
        return parsed, rest

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]} (see `{self.prog} --help`)")


def sections(classes: Sequence[type[Settings]]) -> dict[str, dict[str, Setting]]:
    """Group the settings, each once, by the title of their section."""
    found: dict[str, dict[str, Setting]] = {title: {} for title in _FIRST.split(", ")}
    seen: set[str] = set()
    for settings in classes:
        for name, setting in settings.fields().items():
            if name not in seen:
                seen.add(name)
                found.setdefault(setting.title, {})[name] = setting
    return {title: fields for title, fields in found.items() if fields}


def own_fields(settings: type[Settings]) -> dict[str, Setting]:
    """Return the settings that a method adds to those which the online methods share."""
    return {k: x for k, x in settings.fields().items() if k not in OnlineSettings.fields()}


def add_flags(parser: argparse.ArgumentParser, *classes: type[Settings]) -> None:
    add_sections(parser, sections(classes))


def add_sections(
    parser: argparse.ArgumentParser, titled: dict[str, dict[str, Setting]]
) -> dict[str, argparse._ArgumentGroup]:
    """Add a group of flags for each title, and return the groups."""
    groups = {}
    for title, fields in titled.items():
        group = groups[title] = parser.add_argument_group(title)
        for name, setting in fields.items():
            kinds = list(_parts(setting.field.annotation))
            options: dict[str, Any] = {"metavar": "{" + ",".join(choices(setting)) + "}"}
            if bool in kinds:
                options = {"action": _Switch}
            elif float in kinds or not choices(setting):
                options["metavar"] = "N" if int in kinds and str not in kinds else "X"
            if list in kinds:
                options |= {"action": "extend", "nargs": "+"}
            if name in ("data", "eval_data"):
                options |= {"action": _MoreFiles, "nargs": "+", "metavar": "F"}
            text = description(setting).replace("%", "%%")
            group.add_argument(flag(name), default=argparse.SUPPRESS, help=text, **options)
            if name in _EMPTIED:
                empty, what = _EMPTIED[name]
                group.add_argument(
                    flag(f"no_{name}"),
                    action=_Without,
                    nargs=0,
                    dest=name,
                    const=empty,
                    default=argparse.SUPPRESS,
                    help=f"Leave out {what} that the model's run carries.",
                )
    return groups


def flag(name: str) -> str:
    """Spell a setting's name as a flag."""
    return "--" + name.replace("_", "-")


def choices(setting: Setting) -> list[str]:
    """List the literal values that a setting takes."""
    literals = (part for part in _parts(setting.field.annotation) if get_origin(part) is Literal)
    return [choice for literal in literals for choice in get_args(literal)]


def description(setting: Setting) -> str:
    """Return a setting's help text, with its default."""
    text, default = " ".join((setting.field.description or "").split()), setting.default
    if setting.is_required or default is None or default is False or default in ([], {}):
        return text
    if isinstance(default, list):
        default = " ".join(" ".join(x) if isinstance(x, tuple) else x for x in default)
    return f"{text} Default: {'on' if default is True else default}."


def _parts(annotation: object) -> Iterator[object]:
    yield annotation
    yield get_origin(annotation)
    for argument in get_args(annotation):
        yield from _parts(argument)
