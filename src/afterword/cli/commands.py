"""What each command does. Its docstring is its line in `--help`."""

from typing import Any

import afterword
from afterword.settings.offline import ScoredDataSettings
from afterword.settings.shared import EvalSettings, GenerateSettings


def demo(name: str, out: str | None, seed: int) -> None:
    """Run a whole small job, and show before and after."""
    from afterword.demos import run_demo

    run_demo(name, out, seed)


def train(**settings: Any) -> None:
    """Train a model."""
    afterword.train(**settings)


def evaluate(**settings: Any) -> None:
    """Score a model; print one JSON object."""
    parsed = EvalSettings.parse(settings)
    from afterword.inference import stream_evaluations

    for line in stream_evaluations(parsed):
        _print(line)


def generate(**settings: Any) -> None:
    """Complete prompts; print JSON Lines."""
    parsed = GenerateSettings.parse(settings)
    from afterword.inference import stream_completions

    for line in stream_completions(parsed):
        _print(line)


def data(file: str | None, **settings: Any) -> None:
    """Print a file's rows as training will read them."""
    from afterword.data.preview import preview

    for row in preview(ScoredDataSettings.parse({"data": file} | settings)):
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
