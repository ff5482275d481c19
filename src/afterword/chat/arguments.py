"""Give a tool call's arguments the types that the tool's JSON schema names."""

import json
from contextlib import suppress
from urllib.parse import unquote

from afterword._support.cells import parsed
from afterword.chat.messages import Json

_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def argument_types(parameters: Json, name: str) -> set[str]:
    """Return the JSON types that an argument may have, through any references and unions."""
    types: set[str] = set()
    for schema in alternatives(parameters, parameters):
        properties = schema.get("properties")
        own = properties.get(name) if isinstance(properties, dict) else None
        for choice in alternatives(own or schema.get("additionalProperties"), parameters):
            types |= stated_types(choice)
    return types


def cast(text: str, types: set[str]) -> object:
    """Read text as one of these types. If it spells none of them, it stays text."""
    word = text.strip()
    if "null" in types and word in ("null", "None"):
        return None
    if types & {"integer", "number"}:
        with suppress(ValueError):
            number = json.loads(word, parse_constant=str)
            if type(number) is int or (type(number) is float and "number" in types):
                return number
            if type(number) is float and number.is_integer():
                return int(number)
    if "boolean" in types and word.lower() in _BOOLEANS:
        return _BOOLEANS[word.lower()]
    if word.startswith(("[", "{")):
        value = parsed(word)  # some templates write these as Python does
        if isinstance(value, list | dict) and _TYPE_NAMES[type(value)] in types:
            return value
    return text


def alternatives(schema: object, root: Json) -> list[Json]:
    """List a schema with all those that it refers to or combines. References may form a cycle."""
    found: dict[int, Json] = {}
    waiting = [schema]
    while waiting:
        each = waiting.pop()
        if isinstance(each, dict) and id(each) not in found:
            found[id(each)] = each
            waiting.append(referred(each.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += as_list(each.get(keyword))
    return list(found.values())


def referred(reference: object, root: Json) -> object:
    """Follow a JSON pointer within the schema. One that leads elsewhere gives None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def stated_types(schema: Json) -> set[str]:
    """Return the types that one schema states, or else those that its other keywords imply."""
    types = {name for name in as_list(schema.get("type")) if isinstance(name, str)}
    if not types:
        values = [schema["const"]] if "const" in schema else as_list(schema.get("enum"))
        types = {_TYPE_NAMES.get(type(value), "string") for value in values}
        implied = {"properties": "object", "items": "array"}
        types |= {name for keyword, name in implied.items() if keyword in schema}
    return types | {"null"} if schema.get("nullable") else types


def as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]
