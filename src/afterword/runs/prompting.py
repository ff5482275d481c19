"""Carry a run's way of making prompts to the commands that use its model."""

from collections.abc import Mapping
from typing import Any, TypeVar

from afterword.runs.stored_models import resolve
from afterword.settings.model import ModelSettings

Given = TypeVar("Given", bound=ModelSettings)


def prompting_of(model: object) -> dict[str, Any] | None:
    """Return the settings with which a model's run made prompts; None if no run is known."""
    return resolve(model).prompting if isinstance(model, str) else None


def with_run_prompting(settings: Given) -> Given:
    """Fill in the settings of prompts that the user left open, from the model's run."""
    return with_prompting(settings, prompting_of(settings.model))


def with_prompting(settings: Given, prompting: Mapping[str, Any] | None) -> Given:
    """Fill in the settings that the user left open. They are not refused if they have no effect."""
    kind = type(settings)
    given = {name: value for name, value in settings if name in settings.model_fields_set}
    left_open = kind.model_fields.keys() - given.keys()
    carried = {name: value for name, value in (prompting or {}).items() if name in left_open}
    return kind.parse(given | carried, stored=carried) if carried else settings
