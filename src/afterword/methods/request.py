"""A run's settings, from its arguments, a config file and the run that it resumes."""

import os
from pathlib import Path
from typing import Any

from afterword.methods.memory import method as memory_method
from afterword.methods.registry import ALGORITHMS, algorithm_name, train_settings
from afterword.objectives.presets import PRESETS
from afterword.runs import migrations
from afterword.runs.folder import RunFolder
from afterword.runs.prompting import prompting_of, prompting_of_store
from afterword.settings.config_file import (
    Config,
    read_config,
    refuse_placeholders,
    relocated,
)
from afterword.settings.run import overridden
from afterword.training.lifecycle import resuming
from afterword.training.run_spec import RunSpec


def read_request(
    defaults: dict[str, Any], file: str | os.PathLike[str] | None, arguments: dict[str, Any]
) -> RunSpec:
    """Merge a run's settings. Arguments win over the file, and that over the defaults."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if file:
        config, folder = read_config(os.fspath(file)), Path(file).expanduser().parent
        if RunFolder(folder).holds_run():
            config = relocated(config, folder)
        given = overridden(_given(config, given), given)
    given = overridden(defaults, given)
    stored = None
    run = RunFolder(given["out"]) if given.get("resume") and "out" in given else None
    if run and run.holds_run():
        stored = read_config(run.path / "config.toml")
        stored = migrations.with_newer_settings(stored, algorithm_name(stored.values))
        values = resuming.resumed_values(relocated(stored, run.path).values, given)
        refuse_placeholders(values)
        from_run = stored.values
    else:
        refuse_placeholders(given)
        from_run = _carried(given)
        values = from_run | given
    if values.get("dry_run"):  # which writes nothing, and so needs no folder
        values = {"out": ""} | values
    earlier = _given(stored, {}) if stored else {}
    chosen = {name for name, x in overridden(earlier, given).items() if not _is_left_open(x)}
    return RunSpec(train_settings(values, from_run), set(given), chosen, stored)


def _carried(given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of prompts that a new run takes from its store, or its model's run."""
    left_open = ALGORITHMS[algorithm_name(given)].settings.fields().keys() - given.keys()
    model, prompting = given.get("model"), prompting_of_store(given.get("rollouts"))
    if prompting is None:
        prompting = prompting_of(os.fspath(model) if isinstance(model, os.PathLike) else model)
    return {name: value for name, value in (prompting or {}).items() if name in left_open}


def _given(config: Config, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the values in a config that the user gave."""
    algorithm = config.given.get("algorithm")
    if not config.is_mixed or algorithm not in ALGORITHMS:
        return config.given
    objectives = {name: x.objective for name, x in PRESETS.items()}
    objectives["memory"] = memory_method.OBJECTIVE
    settings = ALGORITHMS[algorithm].settings
    return migrations.given_in_format_1(config.given, settings, objectives.get(algorithm), flags)


def _is_left_open(value: object) -> bool:
    """Say whether a value asks for the default."""
    return isinstance(value, str) and value == "auto"
