"""Name each task's metrics, and combine several tasks' held-out scores into one."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from afterword.rollouts.summary import Metrics, by_group, group_metrics, summarise
from afterword.trajectory import Trajectory


def by_task(trajectories: Iterable[Trajectory]) -> dict[str, list[Trajectory]]:
    tasks = defaultdict(list)
    for trajectory in trajectories:
        tasks[trajectory.task].append(trajectory)
    return dict(tasks)


def of_task(name: str, metrics: Metrics) -> Metrics:
    """Put a task's metrics under its name. Its mean reward is also simply `reward`."""
    headline = {"reward": metrics["reward/mean"]} if "reward/mean" in metrics else {}
    return {f"tasks/{name}/{key}": value for key, value in (headline | metrics).items()}


def each_task(metrics: Metrics) -> dict[str, Metrics]:
    """Take each task's metrics out again, by the task's name."""
    tasks: dict[str, Metrics] = defaultdict(dict)
    for key, value in metrics.items():
        if key.startswith("tasks/"):
            _, name, own_key = key.split("/", 2)
            tasks[name][own_key] = value
    return dict(tasks)


def step_metrics(
    names: Sequence[str], sampled: Sequence[Trajectory], trained: Sequence[Trajectory]
) -> Metrics:
    """Summarise what each task sampled in a step, with its share of what is trained on."""
    metrics: Metrics = {}
    parts = by_task(sampled)
    for name in names:
        own: Metrics = {"reward/mean": None}
        if name in parts:
            own = summarise(parts[name]) | group_metrics(by_group(parts[name]))
        metrics |= of_task(name, own | {"share": fmean(x.task == name for x in trained)})
    return metrics


def combined(evaluations: Mapping[str, Metrics], weights: Mapping[str, float]) -> Metrics:
    """Join tasks' evaluations: each under its name, with totals. A lone task has no name.

    Counts are summed. Other figures are averaged by the tasks' weights, so that the number of
    held-out rows does not decide how much a task counts.
    """
    if "" in evaluations:
        return evaluations[""]
    counted = {name: weights[name] for name in evaluations if weights[name]}
    counted = counted or dict.fromkeys(evaluations, 1.0)
    metrics: Metrics = {}
    for key in dict.fromkeys(key for name in counted for key in evaluations[name]):
        having = [name for name in counted if key in evaluations[name]]
        total = sum(counted[name] for name in having)
        shares = [counted[name] / total for name in having]
        metrics[key] = _total(key, [evaluations[name] for name in having], shares)
    for name, evaluation in evaluations.items():
        metrics |= of_task(name, evaluation | {"weight": counted.get(name, 0.0)})
    return metrics


def _total(key: str, evaluations: list[Metrics], shares: list[float]) -> Any:
    values = [evaluation[key] for evaluation in evaluations]
    if None in values:
        return None
    if key.endswith("/min"):
        return min(values)
    if key.endswith("/interval"):
        stem = key.removesuffix("/interval")
        centres = [x[stem] if stem in x else x[f"{stem}/mean"] for x in evaluations]
        return _interval(centres, values, shares)
    if all(isinstance(value, int) for value in values):
        return sum(values)
    return fmean(values, shares)


def _interval(
    centres: list[float], intervals: list[list[float]], shares: list[float]
) -> list[float]:
    """Compute the interval of a weighted mean of independent figures, from their own intervals.

    Each side's margins add in squares (Zou and Donner's method of variance estimates recovery).
    """
    parts = list(zip(centres, intervals, shares, strict=True))
    below = math.hypot(*(share * (centre - low) for centre, (low, _), share in parts))
    above = math.hypot(*(share * (high - centre) for centre, (_, high), share in parts))
    return [fmean(centres, shares) - below, fmean(centres, shares) + above]
