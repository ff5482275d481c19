"""Read a run's metrics over time, from our folder or from TRL's trainer_state.json."""

import json
import math
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from afterword._support.json_types import JsonObject
from afterword.errors import UsageError
from afterword.runs.folder import RunFolder
from afterword.settings.config_file import Config, read_config

_SAMPLES_READ = 64
_FROM_TRL = {
    "reward": "reward/mean",
    "frac_reward_zero_std": "groups/tied",
    "clip_ratio/region_mean": "clip/fraction",
    "completions/mean_length": "length/mean",
    "completions/clipped_ratio": "length/truncated",
    "sampling/sampling_logp_difference/mean": "mismatch/mean",
    "learning_rate": "lr",
    "step_time": "time/step",
}


class Series(NamedTuple):
    """One metric's values, with the steps that measured them."""

    steps: np.ndarray
    values: np.ndarray


@dataclass
class RunHistory:
    """A run's settings, and its logged metrics and evaluations."""

    folder: Path
    settings: JsonObject
    lines: list[JsonObject]
    evaluations: list[JsonObject]
    prompts_are_messages: bool = False
    has_default_lr: bool = False  # the user named none

    @property
    def samples_online(self) -> bool:
        """Whether the run samples. If not, its reward is the data's, and not the model's."""
        is_offline = self.settings.get("algorithm") in ("ilql", "sft") or self.learns_pairs
        return not is_offline and "rollouts" not in self.settings

    @property
    def learns_pairs(self) -> bool:
        return self.settings.get("algorithm") in ("dpo", "reward_model")

    @property
    def distills(self) -> bool:
        """Whether the loss is the KL from a teacher. Any reward is then only measured."""
        return self.settings.get("algorithm") == "distill"

    @property
    def is_in_supervised_stage(self) -> bool:
        stages, number = self.settings.get("stages"), self.lines and self.lines[-1].get("stage")
        return bool(stages and number and stages[number - 1].get("method") == "supervised")

    def latest_stage(self) -> "RunHistory":
        """Keep only the latest stage: stages differ in data and loss, so do not compare."""
        stage = self.lines[-1].get("stage") if self.lines else None
        lines, evaluations = (
            [line for line in log if line.get("stage") == stage]
            for log in (self.lines, self.evaluations)
        )
        return replace(self, lines=lines, evaluations=evaluations)

    def series(self, name: str) -> Series:
        """Return a metric's finite values by step. Those of `eval/...` include step 0."""
        lines = self.evaluations if name.startswith("eval/") else self.lines
        points = ((line["step"], line.get(name.removeprefix("eval/"))) for line in lines)
        known = [(step, x) for step, x in points if isinstance(x, int | float) and math.isfinite(x)]
        steps, values = np.array(known, dtype=float).reshape(-1, 2).T
        return Series(steps.astype(int), values)

    def evaluations_with(self, interval: str) -> list[JsonObject]:
        """List the evaluations that have an interval, unless its reward failed on most samples."""
        failed = "check/failed" if interval == "check/interval" else "reward/failed"
        return [
            line
            for line in self.evaluations
            if line.get(interval) and 2 * line.get(failed, 0) <= line.get("samples", 0)
        ]

    def names(self, prefix: str) -> list[str]:
        """List the logged metrics whose names start with `prefix`."""
        return sorted(name for name in set().union(*self.lines) if name.startswith(prefix))


def read_history(where: str | Path) -> RunHistory:
    path = Path(where).expanduser()
    folder = RunFolder(path)
    if (path / "metrics.jsonl").is_file():
        return history_of(path, list(folder.read("metrics")), list(folder.read("evals")))
    if path.is_file():
        return _read_trl(path)
    states = [*path.glob("trainer_state.json"), *path.glob("checkpoint-*/trainer_state.json")]
    if not states:
        raise UsageError(f"{where} holds neither metrics.jsonl nor TRL's trainer_state.json.")
    return max((_read_trl(state) for state in states), key=lambda history: len(history.lines))


def history_of(path: Path, lines: list[JsonObject], evaluations: list[JsonObject]) -> RunHistory:
    """Add a run's settings to the metrics that were read from its folder."""
    folder = RunFolder(path)
    samples = islice(folder.read("samples"), _SAMPLES_READ)
    are_messages = any(isinstance(line.get("prompt"), list) for line in samples)
    config = read_config(path / "config.toml") if folder.holds_run() else Config({})
    return RunHistory(path, config.values, lines, evaluations, are_messages, "lr" in config.derived)


def _read_trl(file: Path) -> RunHistory:
    try:
        logged = json.loads(file.read_text(encoding="utf-8"))["log_history"]
        lines = [
            {_FROM_TRL.get(k, k): x for k, x in line.items()} for line in logged if "reward" in line
        ]
        evaluations = [
            {"step": line["step"], "reward/mean": line["eval_reward"]}
            for line in logged
            if "eval_reward" in line
        ]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{file} is not TRL's trainer_state.json ({error!r}).") from None
    is_checkpoint = file.parent.name.startswith("checkpoint-")
    return RunHistory(file.parent.parent if is_checkpoint else file.parent, {}, lines, evaluations)
