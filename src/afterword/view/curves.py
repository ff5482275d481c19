"""Gather every metric of a run as a curve, thinned to what a chart can show."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from afterword._support.json_types import JsonObject

_MOST_POINTS = 200
# The curves that the first screen shows, in order. The families of _FAMILIES follow the first few.
_LEADING = {
    "reward/mean": "Reward",
    "eval/reward/mean": "Held-out reward",
    "eval/check/mean": "Held-out check",
}
_FAMILIES = {
    r"tasks/([^/]+)/reward": "Reward of the task {}",
    r"eval/tasks/([^/]+)/reward": "Held-out reward of the task {}",
    r"eval/tasks/([^/]+)/check/mean": "Held-out check of the task {}",
    r"tasks/([^/]+)/share": "Share of the task {}",
    r"rewards/(.+)": "Reward: {}",
}
_TITLES = {
    "accuracy": "Share of pairs ranked rightly",
    "eval/accuracy": "Held-out pairs ranked rightly",
    "margin": "Chosen score less rejected",
    "score/chosen": "Score of the chosen",
    "score/rejected": "Score of the rejected",
    "teacher/kl": "KL from the teacher, per token",
    "eval/teacher/kl": "Held-out KL from the teacher",
    "kl": "KL from the start, per token",
    "entropy": "Entropy",
    "length/mean": "Completion length",
    "length/truncated": "Share cut off",
    "groups/tied": "Share of groups tied",
    "groups/failed": "Share of groups failed",
    "clip/fraction": "Share of tokens clipped",
    "tools/calls": "Tool calls in an episode",
    "tools/failed": "Share of tool calls that failed",
    "grad_norm": "Gradient norm",
    "update/kl": "KL of an update, per token",
    "lr": "Learning rate",
    "loss": "Loss",
    "eval/loss": "Held-out loss",
    "mismatch/mean": "Sampler-trainer gap",
    "lag/mean": "Lag, in steps",
    "lag/untrusted": "Share of tokens too stale to trust",
    "value/explained_variance": "Variance the critic explains",
    "replay/kl": "KL of replayed rollouts",
    "think/kl_inside": "KL inside thinking",
    "think/kl_outside": "KL outside thinking",
}
_PHASES = ("sample", "reward", "update", "eval")


class Curves:
    """The curves of one log, which grow as its lines are added."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._points: dict[str, array[float]] = defaultdict(lambda: array("d"))  # step, value, ...
        self._bands: dict[str, list[list[float]]] = defaultdict(list)

    def add(self, lines: Iterable[JsonObject]) -> None:
        for line in lines:
            step = line["step"]
            for name, value in line.items():
                if isinstance(value, (float, int)) and math.isfinite(value):
                    points = self._points[name]
                    points.append(step)
                    points.append(value)
                elif name.endswith("interval") and isinstance(value, list):
                    self._bands[name].append([step, *value])

    def seconds(self) -> dict[str, float]:
        """Sum the time that each phase of the steps took."""
        totals = {x: sum(self._points.get(f"time/{x}", ())[1::2]) for x in _PHASES}
        return {phase: total for phase, total in totals.items() if total}

    def thinned(self) -> dict[str, JsonObject]:
        """Return each curve by its metric's name, with its title if it is a main one."""
        curves = {}
        has_parts = sum(name.startswith("rewards/") for name in self._points) > 1
        for name, points in self._points.items():
            if name == "step" or name.startswith("eval/"):  # evals.jsonl has those, from step 0
                continue
            curve = _averaged(*np.array(points).reshape(-1, 2).T)
            interval = self._bands.get(f"{name.removesuffix('/mean')}/interval", [])
            curve["band"] = interval if len(interval) <= _MOST_POINTS else []
            is_telling = any(curve["values"]) and (has_parts or not name.startswith("rewards/"))
            full_name = self._prefix + name
            if is_telling or full_name in _LEADING:
                curve |= _heading(full_name)
            curves[full_name] = curve
        return curves


def _averaged(steps: np.ndarray, values: np.ndarray) -> JsonObject:
    """Average neighbouring points. Each mean stands at a real step, so that a click finds it."""
    edges = np.linspace(0, len(steps), min(len(steps), _MOST_POINTS) + 1).round().astype(int)
    means = np.add.reduceat(values, edges[:-1]) / np.diff(edges)
    return {
        "steps": steps[edges[1:] - 1].astype(int).tolist(),
        "values": [float(f"{mean:.5g}") for mean in means],
        "span": len(steps) / len(means),
    }


def _heading(name: str) -> JsonObject:
    """Return a main curve's title, its rank on the page and any task that it is about."""
    for rank, (pattern, title) in enumerate((_LEADING | _FAMILIES | _TITLES).items()):
        match = re.fullmatch(pattern, name)
        if match:
            task = {"task": match[1]} if pattern.startswith(("tasks/", "eval/tasks/")) else {}
            return {"title": title.format(*match.groups()), "rank": rank} | task
    return {}
