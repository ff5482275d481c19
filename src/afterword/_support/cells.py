"""Read the lists and objects that a table's cell holds: as they are, as arrays, or as text."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping

from afterword._support.json_types import JsonValue
from afterword.errors import UsageError

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# NumPy prints no commas between a column's items, and wraps those inside them in array(...).
_NUMPY = re.compile(
    rf"(?P<text>{_QUOTED})|(?P<gap>(?<=\}})\s+(?=\{{))|(?P<nan>\bnan\b)"
    r"|\barray(?=\()|,\s*(?:dtype=\w+|shape=\([\d, ]*\))|\bnp\.\w+(?=\()"
)


def plain(value: object) -> JsonValue:
    """Copy a value into plain lists and dicts, with None for pandas' NaN."""
    if isinstance(value, str):
        return value
    if hasattr(value, "model_dump"):  # a message of OpenAI's client
        value = value.model_dump()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def parsed(text: str) -> JsonValue:
    """Parse text as JSON, or as pandas' to_csv writes values; return None if it is neither."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            return plain(ast.literal_eval(_NUMPY.sub(_as_python, text.strip())))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def structured(value: object, where: str) -> JsonValue:
    """Read a cell that must hold a list or an object. An empty one gives None."""
    if not isinstance(value, str):
        return plain(value)
    if value.strip() in ("", "null", "None"):
        return None
    found = parsed(value)
    if not isinstance(found, list | dict):
        raise UsageError(f"{where} must be a list or an object, in JSON; found {value!r:.60}.")
    return found


def without_nulls(value: JsonValue) -> JsonValue:
    """Drop null keys, which Parquet gives an object for the keys of others in its column."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def checked_text(text: str, where: str) -> str:
    """Return the text, or refuse it if it cannot be encoded as UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{where} holds half of a surrogate pair. Remove it.") from None
    return text


def _as_python(match: re.Match[str]) -> str:
    return match["text"] or {"gap": ", ", "nan": "None"}.get(match.lastgroup or "", "")
