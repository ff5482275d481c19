"""Read and write settings as TOML: a user's config, and the one that each run leaves."""

import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import tomli_w

from afterword._support.formats import VERSIONS, check_version
from afterword._support.json_types import JsonObject, JsonValue
from afterword._support.secrets import MASK, masked_values
from afterword.errors import UsageError
from afterword.settings import online  # noqa: F401 (for the marks of its sections)
from afterword.settings.base import Settings, marked
from afterword.settings.judge import rubric_file
from afterword.settings.sources import Files, as_source
from afterword.settings.types import FUNCTION, PATH, PRIVATE

_LIVE = "<passed from Python: "
_REWARDS = ("reward", "eval_reward")
_DERIVED_NOTE = (
    "# What the run chose for the settings that were not given. --resume keeps these values, and\n"
    "# --config chooses them anew: to set one, move it to the top of this file.\n"
)


@dataclass(frozen=True)
class Config:
    """A config file's settings: those that the user gave, and those that the run derived."""

    given: JsonObject
    derived: JsonObject = field(default_factory=dict)
    is_mixed: bool = False  # a run's config of format 1, whose derived values are among the given

    @property
    def values(self) -> JsonObject:
        """Every setting in effect."""
        return self.derived | self.given


def read_config(path: str | Path) -> Config:
    try:
        table = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read the config {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The config {path} is not TOML in UTF-8: {error}.") from None
    values: JsonObject = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name in values:
            raise UsageError(f"The config {path} sets {name} twice. Remove one.")
        values[name] = value
    version, derived = values.pop("format_version", None), values.pop("derived", {})
    check_version("run", 1 if version is None else version, path)
    if not isinstance(derived, dict):
        raise UsageError(f"In the config {path}, derived must be a table. Remove it.")
    return Config(values, derived, is_mixed=version == 1)


def config_text(config: Config) -> str:
    """Format a run's config as TOML."""
    given = tomli_w.dumps({"format_version": VERSIONS["run"], **config.given})
    return f"{given}\n{_DERIVED_NOTE}{tomli_w.dumps({'derived': config.derived})}"


def relocated(config: Config, folder: Path, always: bool = False) -> Config:
    """Follow a run to `folder`: a file that is gone is sought at the same place relative to it.

    With `always`, even where the old file is still there, as it is after a copy.
    """
    old, new = config.values.get("out"), folder.resolve()
    if not isinstance(old, str) or not Path(old).is_absolute():
        return config

    def moved(name: str, value: JsonValue) -> JsonValue:
        if isinstance(value, list):
            return [moved(name, item) for item in value]
        if isinstance(value, dict):  # nested settings
            return {key: moved(key, item) for key, item in value.items()}
        file = stored_file(name, value)
        if file is None or (file.exists() and not always):
            return value
        found = (new / os.path.relpath(file, old)).resolve()
        return value.replace(str(file), str(found), 1) if found.exists() else value

    return replace(config, given=moved("", config.given), derived=moved("", config.derived))


def stored_file(name: str, value: object) -> Path | None:
    """Return the file or folder that a stored setting names, if it names one."""
    if not isinstance(value, str) or name not in marked(PATH) | marked(FUNCTION):
        return None
    if name in marked(FUNCTION):
        value = _reward_model(value) or str(rubric_file(value) or value.rpartition(":")[0])
    return Path(value) if Path(value).is_absolute() else None


def storable(values: Mapping[str, JsonValue]) -> JsonObject:
    """Convert settings for writing: paths become absolute, objects their names, and keys masks."""
    return {name: _storable(name, value) for name, value in values.items()}


def refuse_placeholders(values: Mapping[str, JsonValue]) -> None:
    """Refuse a stored setting that only names a Python object, or whose key was masked."""
    for name, value in values.items():
        if name in marked(PRIVATE) and MASK in str(value):
            raise UsageError(
                f"That run's {name} held a key, which was not stored. Give {name} again, with the "
                f"key in place of {MASK}."
            )
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict) and name not in marked(PATH):  # nested settings
                refuse_placeholders(item)
            if isinstance(item, str) and item.startswith(_LIVE):
                raise UsageError(f"That run's {name} was a Python object. Give {name} again.")


def _reward_model(value: str) -> str | None:
    """Return the NAME of model:NAME[:LABEL]."""
    return value.split(":")[1] if value.startswith("model:") else None


def _holds_null(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_null, value.values() if isinstance(value, dict) else value))
    return value is None


def _storable(name: str, value: JsonValue) -> JsonValue:
    if isinstance(value, list) and value and isinstance(value[0], Settings):
        value = [section.in_effect() for section in value]
    if name in marked(PRIVATE):
        value = masked_values(value)
    if isinstance(value, dict) and name not in marked(PATH) and _holds_null(value):
        return json.dumps(value)  # TOML has no null, and such a setting also takes JSON
    if name in ("data", "eval_data"):
        value = as_source(value)  # a stored list of names has lost its type
    if isinstance(value, dict) and name in marked(FUNCTION):  # several, by name
        return {key: _storable(name, item) for key, item in value.items()}
    if isinstance(value, Files) or (name in marked(FUNCTION) and isinstance(value, list)):
        return [_storable(name, item) for item in value]
    if (
        isinstance(value, list)
        and name not in marked(PATH)
        and all(isinstance(x, dict) for x in value)
    ):
        return [storable(table) for table in value]  # nested settings
    if name not in marked(PATH) | marked(FUNCTION):
        is_list = isinstance(value, list)
        return [list(x) if isinstance(x, tuple) else x for x in value] if is_list else value
    if not isinstance(value, str):
        return f"{_LIVE}{getattr(value, '__name__', type(value).__name__)}>"
    rubric = rubric_file(value) if name in _REWARDS else None
    if rubric:
        return f"judge:{rubric.resolve()}"
    file, _, function = value.rpartition(":")
    if name in marked(FUNCTION):
        is_file = file.endswith(".py") and Path(file).expanduser().exists()
        return f"{Path(file).expanduser().resolve()}:{function}" if is_file else value
    path = Path(value).expanduser()
    folder, at, split = value.rpartition("@")
    may_be_split = name.endswith("data") and folder and not path.exists()
    if may_be_split and Path(folder).expanduser().is_dir():
        return f"{Path(folder).expanduser().resolve()}{at}{split}"
    return str(path.resolve()) if name == "out" or path.exists() else value
