"""The types of data that comes from JSON, TOML or a table, whose reader checks what it finds."""

from typing import Any

JsonValue = Any
JsonObject = dict[str, JsonValue]
