"""Carry a run's way of making prompts to the commands that use its model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from afterword._support import atomic
from afterword._support.json_types import JsonObject
from afterword.runs.model_files import ModelFiles
from afterword.runs.stored_models import RECORD_FILE, resolve
from afterword.settings.base import Settings
from afterword.settings.data import PROMPTING

Given = TypeVar("Given", bound=Settings)


def prompting_of(model: object) -> JsonObject | None:
    """Return the settings with which a model's run made prompts; None if no run is known."""
    return resolve(model).prompting if isinstance(model, str) else None


def save_with_store(settings: Settings, store: Path) -> None:
    """Record how a new store's prompts are made, for the runs that will train on it."""
    if not (store / RECORD_FILE).exists():
        prompting = {name: x for name, x in settings.flat().items() if name in PROMPTING and x}
        atomic.write_text(store / RECORD_FILE, json.dumps({"prompting": prompting}, default=str))


def prompting_of_store(store: object) -> JsonObject | None:
    """Return the settings with which a store's prompts were made, if it records them."""
    if not isinstance(store, str | Path):
        return None
    return ModelFiles(str(Path(store).expanduser())).read_json(RECORD_FILE).get("prompting")


def with_run_prompting(settings: Given) -> Given:
    """Fill in the settings of prompts that the user left open, from the model's run."""
    return with_prompting(settings, prompting_of(settings.flat()["model"]))


def with_prompting(settings: Given, prompting: Mapping[str, Any] | None) -> Given:
    """Fill in the settings that the user left open. They are not refused if they have no effect."""
    kind = type(settings)
    given = {name: value for name, value in settings.flat().items() if settings.was_given(name)}
    left_open = kind.fields().keys() - given.keys()
    carried = {name: value for name, value in (prompting or {}).items() if name in left_open}
    return kind.parse(given | carried, stored=carried) if carried else settings
