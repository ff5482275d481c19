"""Settings as TOML: a user's config, and the one that each run leaves."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from afterword.errors import UsageError
from afterword.formats import VERSIONS, check_version

_LIVE = "<passed from Python: "
_PATHS = ("model", "tokenizer", "data", "eval_data", "out", "rollouts")
_FUNCTIONS = ("reward", "loss", "advantage_function", "env")


def read_config(path: str | Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read the config {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The config {path} is not TOML in UTF-8: {error}.") from None
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name in values:
            raise UsageError(f"The config {path} sets {name} twice. Remove one.")
        values[name] = value
    check_version("run", values.pop("format_version", 1), path)
    return values


def config_text(values: Mapping[str, Any]) -> str:
    return tomli_w.dumps({"format_version": VERSIONS["run"], **values})


def storable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as they are written: paths absolute, and live objects by their name alone."""
    return {name: _storable(name, value) for name, value in values.items()}


def refuse_placeholders(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            if name == "stages" and isinstance(item, dict):
                refuse_placeholders(item)
            if isinstance(item, str) and item.startswith(_LIVE):
                raise UsageError(f"That run's {name} was a Python object. Give {name} again.")


def _storable(name: str, value: Any) -> Any:
    if name == "reward" and isinstance(value, list):
        return [_storable(name, item) for item in value]
    if name == "stages":
        return [storable(stage) for stage in value]
    if name not in _PATHS + _FUNCTIONS:
        return (
            [list(x) if isinstance(x, tuple) else x for x in value]
            if isinstance(value, list)
            else value
        )
    if not isinstance(value, str):
        return f"{_LIVE}{getattr(value, '__name__', type(value).__name__)}>"
    file, _, function = value.rpartition(":")
    if name in _FUNCTIONS:
        is_file = file.endswith(".py") and Path(file).expanduser().exists()
        return f"{Path(file).expanduser().resolve()}:{function}" if is_file else value
    path = Path(value).expanduser()
    return str(path.resolve()) if name == "out" or path.exists() else value
