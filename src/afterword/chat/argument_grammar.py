"""Write the grammar of a call's arguments, in forms that put each one between tags.

A string is bare text there, and any other value is JSON.
"""

import json
from typing import NamedTuple

from afterword.chat.arguments import alternatives, stated_types
from afterword.chat.lark import ANY, Rules, either, literal
from afterword.chat.messages import Json
from afterword.chat.schemas import moved
from afterword.errors import UsageError

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_OF_ARGUMENTS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}


class Tagging(NamedTuple):
    """The parts of an argument in order, as Lark's literals and patterns."""

    before_key: str
    after_key: str
    after_value: str
    padding: str = ""  # between a value and the tag after it; a text may leave it out
    quote: str = ""  # around a string
    gap: str = ""  # after an argument
    separator: str = ""  # that must stand between two

    @property
    def ending(self) -> str:
        return f"{self.padding} {self.after_value}"


QWEN = Tagging('"<parameter="', r'">\n"', '"</parameter>"', padding=r'"\n"', gap=r'"\n"')
GLM = Tagging('"<arg_key>"', r'"</arg_key>" /\n?/ "<arg_value>"', '"</arg_value>"', gap=r'"\n"?')
GEMMA = Tagging("", '":"', "", quote=literal('<|"|>'), separator='","')


def tagged_arguments(rules: Rules, tagging: Tagging, schema: Json | None, tool: str) -> str:
    """Add rules for arguments that fit a schema, in its order; with no schema, for any."""
    if schema is None:
        values = [_text(rules, tagging), *([rules.json({})] if tagging.quote else [])]
        one = _argument(rules, tagging, "/[A-Za-z0-9_.-]{1,64}/", values)
        return f"({one} ({tagging.separator} {one})*)?"
    properties, required = schema.get("properties", {}), schema.get("required", [])
    is_plain = isinstance(properties, dict) and isinstance(required, list)
    if not is_plain or schema.keys() - _OF_ARGUMENTS - _NOTES:
        raise _unenforceable(tool, "is more than a list of properties")
    if not all(isinstance(key, str) and key in properties for key in required):
        raise _unenforceable(tool, "requires a property that it does not list")
    # The arguments from here on: where none has been written yet, and where one has.
    first = later = '""'
    for key in reversed(properties):
        one = _argument(rules, tagging, literal(key), _values(rules, tagging, schema, key, tool))
        taken = f"{one} {later}"
        first = rules.rule(taken if key in required else f"{taken} | {first}")
        taken = f"{tagging.separator} {taken}"
        later = rules.rule(taken if key in required else f"{taken} | {later}")
    return first


def _argument(rules: Rules, tagging: Tagging, key: str, values: list[str]) -> str:
    opening = rules.terminal(tagging.before_key, key, tagging.after_key)
    return rules.rule(f"{opening} {either(values)} {tagging.gap}")


def _text(rules: Rules, tagging: Tagging) -> str:
    """Any text up to its end. With the next argument's tag in it, it would be read as unclosed."""
    text = f"({ANY} & ~({ANY} {tagging.before_key} {ANY}))" if tagging.before_key else ANY
    return f"{tagging.quote} {rules.shortest(text, tagging.quote, tagging.after_value)}"


def _values(rules: Rules, tagging: Tagging, schema: Json, key: str, tool: str) -> list[str]:
    """List the ways to write an argument's value, each through the tag that ends it."""
    own = schema["properties"][key]
    parts = alternatives(own, schema)
    types = {name for part in parts for name in stated_types(part)}
    strings = _strings(rules, tagging, parts) if "string" in types or not types else []
    if tagging.quote:  # this form's reader takes JSON's strings too
        is_only_text = strings and types == {"string"}
        return strings if is_only_text else [*strings, _json(rules, schema, own)]
    if types and "string" not in types:
        return [f"{_json(rules, schema, own)} {rules.terminal(tagging.ending)}"]
    if not strings:
        raise _unenforceable(tool, f"limits the text of {key!r:.40} by more than an enum")
    nulls = [rules.terminal('"null"', tagging.ending)] if "null" in types else []
    return strings + nulls


def _strings(rules: Rules, tagging: Tagging, parts: list[Json]) -> list[str]:
    """List the ways to write a string that fits: any text, or an enum's. Else there is none."""
    unions = [part for part in parts if "$ref" in part or "anyOf" in part]
    if any(part.keys() - _NOTES not in ({"$ref"}, {"anyOf"}) for part in unions):
        return []
    leaves = [part for part in parts if part not in unions and stated_types(part) != {"null"}]
    keywords = {keyword for leaf in leaves for keyword in leaf} - _NOTES - {"type"}
    if not keywords:
        return [_text(rules, tagging)]
    lists = [[leaf["const"]] if "const" in leaf else leaf.get("enum") for leaf in leaves]
    if keywords - {"enum", "const"} or not all(isinstance(x, list) for x in lists):
        return []
    values = [value for each in lists for value in each or () if value is not None]
    if not values or not all(isinstance(value, str) for value in values):
        return []
    choice = either(list(map(literal, values)))
    return [rules.terminal(tagging.quote, choice, tagging.quote, tagging.ending)]


def _json(rules: Rules, root: Json, own: object) -> str:
    if '"$ref"' not in json.dumps(own):
        return rules.json({"allOf": [own]})
    place = "#/$defs/root"
    return rules.json({"allOf": [moved(own, place)], "$defs": {"root": moved(root, place)}})


def _unenforceable(tool: str, cause: str) -> UsageError:
    return UsageError(
        f"The strict tool {tool!r:.60} {cause}, which cannot be enforced in this model's form of "
        "call. Simplify its schema, or leave out strict."
    )
