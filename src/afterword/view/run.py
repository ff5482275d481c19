"""One run as the view knows it: its curves, its verdict and its samples, kept up to date."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from afterword._support.json_types import JsonObject
from afterword._support.secrets import masked_values
from afterword._support.spans import Tags
from afterword.doctor.findings import all_findings
from afterword.doctor.history import RunHistory, history_of
from afterword.doctor.learning import verdict_given
from afterword.errors import UsageError
from afterword.runs.folder import LOGS
from afterword.settings.config_file import read_config
from afterword.settings.sampling import THINK_TAGS
from afterword.view.curves import Curves
from afterword.view.index import SampleIndex
from afterword.view.logs import Log, check_inside

_FILES = ("config.toml", *(f"{name}.jsonl" for name in LOGS))
_REST = 30  # times as long as a verdict took, before the next: a long run's would slow training


class _Metrics:
    """The lines of metrics.jsonl or evals.jsonl, and their curves."""

    def __init__(self, path: Path, prefix: str = "") -> None:
        self.log, self.curves = Log(path), Curves(prefix)
        self.lines: list[JsonObject] = []

    def add(self, lines: list[JsonObject]) -> None:
        self.lines += lines
        self.curves.add(lines)

    def update(self) -> None:
        for lines in iter(self.log.read, None):
            self.add([line for _, line in lines])


class ViewedRun:
    """A run's folder, which is only read. Given a `history`, its metrics are those and stay so."""

    def __init__(self, name: str, folder: Path, history: RunHistory | None = None) -> None:
        self.name, self.folder, self._history = name, folder, history
        self._indexes: dict[bool, SampleIndex] = {}
        self._forget_metrics()
        if history:
            self._steps.add(history.lines)
            self._evaluations.add(history.evaluations)

    def _forget_metrics(self) -> None:
        self._steps = _Metrics(self.folder / "metrics.jsonl")
        self._evaluations = _Metrics(self.folder / "evals.jsonl", "eval/")
        self._verdict: JsonObject = {}
        self._judged, self._next_verdict = (-1, -1), 0.0

    def close(self) -> None:
        for index in self._indexes.values():
            index.close()

    def state(self) -> JsonObject:
        """Return the run's name, and a version that changes with its files. It reads none."""
        stats = []
        for name in _FILES:
            with suppress(OSError):
                stats.append((self.folder / name).stat())
        version = " ".join(f"{x.st_size}:{x.st_mtime_ns}" for x in stats)
        changed = max((x.st_mtime for x in stats), default=0)
        return {"name": self.name, "version": version, "changed": changed}

    def overview(self) -> JsonObject:
        """Return the verdict, the curves and the settings."""
        if not self._history:
            if self._steps.log.was_rewritten() or self._evaluations.log.was_rewritten():
                self._forget_metrics()
            self._steps.update()
            self._evaluations.update()
        lines, evaluations = self._steps.lines, self._evaluations.lines
        counts = len(lines), len(evaluations)
        if counts != self._judged and time.monotonic() >= self._next_verdict:
            began = time.thread_time()
            self._verdict, self._judged = self._judge(), counts
            self._next_verdict = time.monotonic() + _REST * (time.thread_time() - began)
        return self._verdict | {
            "name": self.name,
            "step": lines[-1]["step"] if lines else 0,
            "evaluated": evaluations[-1]["step"] if evaluations else None,
            "settings": {k: str(x) for k, x in masked_values(self.settings()).items()},
            "curves": self._steps.curves.thinned() | self._evaluations.curves.thinned(),
            "seconds": self._steps.curves.seconds(),
            "damaged": self._steps.log.damaged + self._evaluations.log.damaged,
            "is_behind": counts != self._judged,
        }

    def settings(self) -> JsonObject:
        if self._history:
            return self._history.settings
        path = self.folder / "config.toml"
        check_inside(path)
        return read_config(path).values if path.exists() else {}

    def think_tags(self) -> Tags:
        return self.settings().get("think_tags", THINK_TAGS)

    def log(self, held_out: bool) -> Log:
        return Log(self.folder / ("eval_samples.jsonl" if held_out else "samples.jsonl"))

    def index(self, held_out: bool) -> SampleIndex:
        """Return the index of a whole log, as far as it has been built."""
        if held_out not in self._indexes:
            self._indexes[held_out] = SampleIndex(self.log(held_out).path)
        return self._indexes[held_out]

    @contextmanager
    def step_index(self, held_out: bool, step: int) -> Iterator[SampleIndex]:
        """Index one step, which is quick however long the log is."""
        with closing(SampleIndex(self.log(held_out).path, step)) as index:
            index.update()
            yield index

    def _judge(self) -> JsonObject:
        try:
            history = self._history or history_of(
                self.folder, self._steps.lines, self._evaluations.lines
            )
            found = all_findings(history)
            learning, message = verdict_given(history, found)
        except UsageError as error:  # a damaged log still has curves to show
            return {"learning": None, "verdict": f"It cannot be judged. {error}", "findings": []}
        listed = [asdict(finding) for finding in found if finding.still_matters]
        return {"learning": learning, "verdict": message, "findings": listed}
