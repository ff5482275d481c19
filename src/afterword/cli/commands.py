"""One function for each command. Its docstring is its line in `--help`."""

import logging
from concurrent.futures import Future
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import afterword
from afterword._support.json_types import JsonObject
from afterword.errors import UsageError
from afterword.inference.settings import (
    EvalSettings,
    ExportSettings,
    GenerateSettings,
    ServeSettings,
)
from afterword.methods.memory.settings import ChatSettings
from afterword.settings.data import PreviewSettings
from afterword.settings.sources import Files


def demo(name: str, out: str | None, seed: int) -> None:
    """Run a whole small job, and show before and after."""
    from afterword.demos import run_demo

    run_demo(name, out, seed)


def train(**settings: Any) -> None:
    """Train a model."""
    result = afterword.train(**settings)
    if isinstance(result, dict):  # the plan of a dry run
        _print(result)


def evaluate(**settings: Any) -> None:
    """Score a model; print one JSON object."""
    parsed = EvalSettings.parse(settings)
    from afterword.inference.evaluate import stream_evaluations

    for line in stream_evaluations(parsed):
        _print(line)


def generate(**settings: Any) -> None:
    """Complete prompts; print JSON Lines."""
    parsed = GenerateSettings.parse(settings)
    from afterword.inference.generate import stream_completions

    for line in stream_completions(parsed):
        _print(line)


def serve(**settings: Any) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs; print its base URL."""
    parsed = ServeSettings.parse(settings)
    from afterword._support.terminal import show
    from afterword.inference.decoding import OpenedModel
    from afterword.inference.serving import Server

    with closing(Server(parsed, OpenedModel(parsed.policy))) as server:
        show(server.url)
        logging.getLogger(__name__).info("Serving %s. Ctrl-C stops.", parsed.policy.model)
        server.run(until=Future())


def export(name: str | None, **settings: Any) -> None:
    """Write a run or a checkpoint as a model to ship, with its card."""
    if name is not None and "model" in settings:
        raise UsageError("The model is named twice. Give M or --model.")
    parsed = ExportSettings.parse({"model": name} | settings)
    from afterword.inference.export import write_export

    write_export(parsed)


def chat(state: str | None, **settings: Any) -> None:
    """Talk to a model through its memory, one line a turn."""
    ChatSettings.parse(settings)
    from afterword.cli.chat import converse

    converse(afterword.MemoryModel(**settings), Path(state).expanduser() if state else None)


def collect(**settings: Any) -> None:
    """Store scored rollouts, for `train --rollouts`."""
    afterword.collect(**settings)


def verify(store: str) -> None:
    """Verify every rollout of a store; print its summary as JSON."""
    from afterword.methods.klpo.store import Store

    _print(Store(store).summary())


def data(files: list[str], **settings: Any) -> None:
    """Print a file's rows as training will read them."""
    from afterword.cli.preview import preview

    names = Files([*files, *settings.get("data", [])])
    for row in preview(PreviewSettings.parse(settings | {"data": names or None})):
        _print(row)


def doctor(runs: list[str], json: bool, report: str | None) -> None:
    """Say whether a run is learning and what is wrong; write its report."""
    from afterword._support.terminal import show
    from afterword.doctor.findings import findings
    from afterword.doctor.history import read_history
    from afterword.doctor.learning import verdict
    from afterword.view.report import write_report

    histories = [read_history(run) for run in runs]
    for run, history in zip(runs, histories, strict=True):
        (learning, message), found = verdict(history), findings(history)
        if json:
            _print({"learning": learning, "verdict": message, "findings": list(map(asdict, found))})
            continue
        show(f"{run}: {message}")
        for finding in found:
            show(f"- {finding.kind}, since step {finding.step}: {finding.message}")
    default = histories[0].folder / "report.html" if len(runs) == 1 else "comparison.html"
    path = Path(report or default)
    try:
        write_report(histories, path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Give --report FILE.") from None
    logging.getLogger(__name__).info("The report is %s.", path)


def algorithms(name: str | None) -> None:
    """List the algorithms, or describe one."""
    from afterword._support.terminal import show
    from afterword.cli.algorithms import describe, overview

    show(overview() if name is None else describe(name))


def check(function: str, algorithm: str | None) -> int:
    """Say which algorithm's loss a function equals, or how it differs."""
    from afterword._support.terminal import show
    from afterword.conformance import identify
    from afterword.user_code.functions import load_function

    verdict = identify(load_function(function, "loss"), algorithm)
    show(verdict)
    return int(algorithm is not None and not verdict.equals)


def _print(values: JsonObject) -> None:
    from afterword.runs.folder import json_line

    print(json_line(values))
