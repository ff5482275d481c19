"""Write report.html: the view's page with its answers inside, so that it works offline."""

import json
import logging
import re
import time
from collections.abc import Iterator, Sequence
from itertools import permutations, zip_longest
from pathlib import Path

from afterword._support import atomic
from afterword._support.json_types import JsonObject, JsonValue
from afterword.doctor.history import RunHistory, read_history
from afterword.errors import UsageError
from afterword.runs.callback import Callback, Run
from afterword.view import answers
from afterword.view.page import page
from afterword.view.query import Query
from afterword.view.run import ViewedRun
from afterword.view.runs import distinct_names

log = logging.getLogger(__name__)

# How every report has begun, since the first release.
_OPENING = re.compile(r"<!doctype html>\n(<(html|meta|link) .*\n)+<title>[^<]* · afterword</title>")
_REFRESH_SECONDS = 30
_MOST_GROUPS = 8  # of a step
_MOST_COMPARED = 4  # runs, in pairs
_MOST_DIFFERENCES = 25  # held-out prompts that a run wins
_MOST_CHARACTERS = 4000  # of one text
_SAMPLE_BYTES = 3_000_000  # of all the runs together


class Reporter(Callback):
    """The callback that keeps a run's report up to date, in at most a hundredth of its time."""

    def on_start(self, run: Run) -> None:
        self.next_report = time.monotonic() + _REFRESH_SECONDS

    def on_step(self, run: Run, metrics: JsonObject) -> None:
        began = time.monotonic()
        if began >= self.next_report:
            self._write(run)
            self.next_report = began + max(_REFRESH_SECONDS, 100 * (time.monotonic() - began))

    def on_end(self, run: Run) -> None:
        self._write(run)

    def _write(self, run: Run) -> None:
        try:
            history = read_history(run.folder)
            if history.lines:
                write_report([history], run.folder / "report.html")
        except (OSError, UsageError) as error:  # no reason to end the run, nor to hide what did
            log.warning("report.html in %s is left alone: %s", run.folder, error)


def write_report(histories: Sequence[RunHistory], path: Path) -> None:
    """Write the report of some runs. It replaces an earlier report, and nothing else."""
    _check_target(path)
    folders = [history.folder.resolve() for history in histories]
    names = distinct_names([(folder, folder.name) for folder in folders])
    runs = [ViewedRun(*parts) for parts in zip(names, folders, histories, strict=True)]
    held: JsonObject = {_key("runs"): {"runs": [{"name": name} for name in names]}}
    verdicts = []
    for run in runs:
        overview = run.overview()
        held[_key("overview", run.name)] = overview
        held |= _samples(run, _SAMPLE_BYTES // len(runs))
        verdicts.append(f"{run.name}, after {overview['step']} steps: {overview['verdict']}")
    for first, second in permutations(runs[:_MOST_COMPARED], 2):
        comparison = answers.comparison(first, second, _MOST_DIFFERENCES)
        held[_key("comparison", first.name, second.name)] = comparison
    atomic.write_text(path, page(", ".join(names), held, "\n".join(verdicts)))


def _key(*parts: object) -> str:
    """Name an answer as `ask` in route.js does."""
    return "\n".join(map(str, parts))


def _samples(run: ViewedRun, room: int) -> JsonObject:
    """Return the answers about some groups, early and late. The steps share the room by turns."""
    held: JsonObject = {}
    steps = [(held_out, step) for held_out in (False, True) for step in _steps(run, held_out)]
    for turn in zip_longest(*(_groups(run, *x) for x in steps)):
        for (held_out, step), group in zip(steps, turn, strict=True):
            size = len(json.dumps(group))
            if group is None or size > room:
                continue
            room -= size
            split = [run.name, "held_out"] if held_out else [run.name]
            held[_key("group", *split, step, group["samples"][0]["group"])] = group
            excerpt = held.setdefault(_key("excerpt", *split), {})
            excerpt.setdefault(step, []).append(group["samples"][0]["group"])
    return held


def _steps(run: ViewedRun, held_out: bool) -> list[int]:
    """Pick the first, the middle and the last step that have samples."""
    samples = run.log(held_out)
    last = samples.last_step() or 0
    steps = {samples.place(x).step for x in (0, last / 2, last)}
    return sorted(step for step in steps if step is not None)


def _groups(run: ViewedRun, held_out: bool, step: int) -> Iterator[JsonObject]:
    """Yield a step's first groups or, with a check, those that it disagrees with most."""
    with run.step_index(held_out, step) as index:
        order = Query(sort="disagreement", descending=True) if index.has_check else Query()
        places = dict.fromkeys(line["place"][0] for line in index.find(order, 1000))
        for place in list(places)[:_MOST_GROUPS]:
            yield _cut(answers.described_group(run, index.group(step, place), index.groups))


def _cut(value: JsonValue) -> JsonValue:
    if isinstance(value, dict):
        return {key: item if key == "pictures" else _cut(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_cut(item) for item in value]
    if isinstance(value, str) and len(value) > _MOST_CHARACTERS:
        half = _MOST_CHARACTERS // 2
        return f"{value[:half]}\n[… `afterword view` shows the rest …]\n{value[-half:]}"
    return value


def _check_target(path: Path) -> None:
    if path.is_dir():
        problem = "is a folder"
    elif path.exists() or path.is_symlink():
        problem = "" if _is_report(path) else "exists, and is not one of afterword's reports"
    else:  # a run may come to need the name, as it does evals.jsonl or model
        is_in_run = (path.parent / "metrics.jsonl").exists()
        is_page = path.suffix.lower() in (".html", ".htm")
        problem = "is in a run's folder, and is not .html" if is_in_run and not is_page else ""
    if problem:
        raise UsageError(f"{path} {problem}. Give --report the name of a new .html file.")


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return bool(_OPENING.match(file.read(2**16)))
