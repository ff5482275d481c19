"""Check that a JSON schema is small enough to enforce, and that some value of it can be written."""

import json
import math

from afterword.chat.arguments import as_list, referred
from afterword.chat.limits import MAX_NESTING, MAX_SCHEMA_CHARACTERS
from afterword.chat.messages import Json
from afterword.errors import UsageError

_LONGEST_VALUE = 100_000  # characters, in the shortest value that fits a schema


def check_schema(schema: Json, name: str) -> None:
    """Refuse what llguidance would take, and then never come to the end of."""
    size = len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")))
    if size > MAX_SCHEMA_CHARACTERS:
        raise UsageError(
            f"{name} has {size:,} characters, and the most is {MAX_SCHEMA_CHARACTERS:,}. "
            "Shorten it."
        )
    if _Lengths(schema).least() > _LONGEST_VALUE:
        raise UsageError(
            f"{name} cannot be met: it requires itself without end, or a value of over "
            f"{_LONGEST_VALUE:,} characters. Require less."
        )


class _Lengths:
    """A lower bound on the characters of a schema's values. References may form cycles."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._known: dict[str, float] = {}  # by reference, from the round before
        self._found: dict[str, float] = {}

    def least(self) -> float:
        # In each round, a value may pass through one more reference that leads back.
        for _ in range(MAX_NESTING):
            self._found = {}
            length = self._of(self._root, 0)
            if length <= _LONGEST_VALUE or self._found == self._known:
                break
            self._known = self._found
        return length

    def _of(self, schema: object, depth: int) -> float:
        if not isinstance(schema, dict):
            return 1
        if depth > MAX_NESTING:
            return math.inf
        types = as_list(schema.get("type"))
        lengths = [min((self._as_type(schema, x, depth) for x in types), default=1)]
        lengths += [self._of(part, depth + 1) for part in as_list(schema.get("allOf"))]
        for keyword in ("anyOf", "oneOf"):
            options = as_list(schema.get(keyword))
            lengths.append(min((self._of(option, depth + 1) for option in options), default=1))
        reference = schema.get("$ref")
        if isinstance(reference, str):
            if reference not in self._found:
                self._found[reference] = self._known.get(reference, math.inf)
                self._found[reference] = self._of(referred(reference, self._root), depth + 1)
            lengths.append(self._found[reference])
        return max(lengths)

    def _as_type(self, schema: Json, kind: object, depth: int) -> float:
        if kind == "string":
            return 1 + _count(schema, "minLength")
        if kind == "array" and _count(schema, "minItems"):
            first = as_list(schema.get("prefixItems"))[: _count(schema, "minItems")]
            length = sum(self._of(item, depth + 1) for item in first)
            others = _count(schema, "minItems") - len(first)
            return 1 + length + (others * self._of(schema.get("items"), depth + 1) if others else 0)
        properties = schema.get("properties")
        if kind == "object" and isinstance(properties, dict):
            required = {str(key) for key in as_list(schema.get("required"))}
            return 1 + sum(self._of(properties.get(key), depth + 1) for key in required)
        return 1


def _count(schema: Json, keyword: str) -> int:
    value = schema.get(keyword)
    return min(max(value, 0), _LONGEST_VALUE) if isinstance(value, int) else 0


def moved(schema: object, place: str) -> object:
    """Copy a schema that will stand at `place` within another, so that its references hold."""
    if isinstance(schema, list):
        return [moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {key: moved(value, place) for key, value in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        copy["$ref"] = place + reference[1:]
    return copy
