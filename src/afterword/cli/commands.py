"""What each command does. Its docstring is its line in `--help`."""

import logging
from typing import Any

import afterword
from afterword.settings.shared import DataSettings, EvalSettings, GenerateSettings

log = logging.getLogger(__name__)


def demo(name: str, out: str | None, seed: int) -> None:
    """Run a whole small job, and show before and after."""
    from afterword.demos import run_demo

    run_demo(name, out, seed)


def train(**settings: Any) -> None:
    """Train a model."""
    afterword.train(**settings)


def evaluate(**settings: Any) -> None:
    """Score a model; print one JSON object."""
    EvalSettings.parse(settings)  # before torch loads
    _print(afterword.evaluate(**settings))


def generate(**settings: Any) -> None:
    """Complete prompts; print JSON Lines."""
    parsed = GenerateSettings.parse(settings)
    from afterword.inference import stream_completions

    for line in stream_completions(parsed):
        _print(line)


def data(file: str | None, **settings: Any) -> None:
    """Print a file's rows as training will read them."""
    from afterword.data.prompts import with_prompts
    from afterword.data.table import read_table

    parsed = DataSettings.parse({"data": file} | settings)
    table = read_table(parsed.data, parsed.header)
    if parsed.prompt_column is None and not parsed.chat and not table.find("prompt"):
        log.warning("%s has no column 'prompt'; training will need --prompt-column.", table.name)
    else:
        table = with_prompts(table, parsed)
    for row in table.rows:
        _print(row)


def algorithms(name: str | None) -> None:
    """List the algorithms, or describe one."""
    from afterword.cli.algorithms import describe, overview

    print(overview() if name is None else describe(name))


def check(function: str, algorithm: str | None) -> int:
    """Say which algorithm's loss a function equals, or how it differs."""
    from afterword.conformance import identify
    from afterword.user_code import load_function

    verdict = identify(load_function(function, "loss"), algorithm)
    print(verdict)
    return int(algorithm is not None and not verdict.equals)


def _print(values: dict[str, Any]) -> None:
    from afterword.runs.folder import json_line

    print(json_line(values))
