"""Score a model on held-out prompts."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import pstdev

from afterword._support import activity, seeds
from afterword.rollouts.failure_scores import held_out_score, with_failures_counted
from afterword.rollouts.mixture import Mixture, Pick
from afterword.rollouts.summary import Metrics, mean, reward_interval, summarise
from afterword.rollouts.task import Task
from afterword.rollouts.task_metrics import each_task
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)

SAMPLES_PER_ROUND = 256  # what one reward call sees, and its time limit covers


def rows_per_round(task: Task) -> int:
    return max(1, SAMPLES_PER_ROUND // task.group_size) * task.processes.size


def sample_all(task: Task, seed: int) -> Iterator[list[Trajectory]]:
    """Yield scored trajectories for all of a task's prompts, a round at a time.

    Every evaluation draws the same random numbers, so two of them differ only by the model.
    """
    size, mixture = rows_per_round(task), Mixture([task])
    for start in activity.counted(range(0, len(task.prompts), size), "rounds"):
        picks = [Pick(0, prompt) for prompt in task.prompts[start : start + size]]
        yield mixture.score(mixture.sample(picks, (seed, seeds.EVALUATION), first_group=start))


def evaluation_metrics(trajectories: list[Trajectory]) -> Metrics:
    """Summarise held-out trajectories, with a confidence interval for the mean reward.

    Failed episodes count against the model, so that the mean is not that of the survivors.
    """
    metrics = dict.fromkeys(["reward/mean", "reward/interval"]) | summarise(trajectories)
    metrics |= _held_out_mean(trajectories, "reward")
    metrics |= {"prompts": len({x.group for x in trajectories}), "samples": len(trajectories)}
    for name in {name for x in trajectories for name in x.reward_parts}:
        parts = with_failures_counted([held_out_score(x, name) for x in trajectories])
        metrics[f"rewards/{name}"] = mean(parts)
    if any(x.check_parts for x in trajectories):
        metrics |= _check_metrics(trajectories)
    _warn_of_failures(metrics)
    return metrics


def as_checked(trajectories: list[Trajectory]) -> list[Trajectory]:
    """Copy trajectories with the check in place of the reward, for the same statistics."""
    return [replace(x, reward=x.check, reward_parts=x.check_parts) for x in trajectories]


def _check_metrics(trajectories: list[Trajectory]) -> Metrics:
    checked = as_checked(trajectories)
    return _held_out_mean(checked, "check") | {
        "check/unscored": sum(x.reward is None for x in checked),
        "check/failed": sum("failed_checks" in x.notes for x in checked),
    }


def _held_out_mean(trajectories: list[Trajectory], kind: str) -> Metrics:
    scores = with_failures_counted([held_out_score(x) for x in trajectories])
    counted = [replace(x, reward=score) for x, score in zip(trajectories, scores, strict=True)]
    known = [score for score in scores if score is not None]
    return {
        f"{kind}/mean": mean(known),
        f"{kind}/interval": reward_interval(counted),
        f"{kind}/std": pstdev(known) if known else None,
        f"{kind}/min": min((x.reward for x in trajectories if x.reward is not None), default=None),
    }


def mostly_unscored(evaluation: Metrics, kind: str = "reward") -> bool:
    """Check whether rewards failed on so many samples that the rest cannot speak for them."""
    return bool(2 * evaluation.get(f"{kind}/failed", 0) > evaluation.get("samples", 0))


def outscores(new: Metrics, old: Metrics, kind: str = "reward") -> bool:
    """Check whether one evaluation's mean `reward`, or `check`, is above another's.

    Failed episodes count as the lowest reward of either, or a crash would beat a negative reward.
    Several tasks' gains are each measured by their own spread, so that no reward's scale decides.
    """
    earlier = each_task(old)
    if not earlier:
        return _gain(new, old, kind) > 0
    gains = [
        task["weight"] * _standard_gain(task, earlier[name])
        for name, task in each_task(new).items()
        if task["weight"] and name in earlier
    ]
    return math.fsum(gains) > 0


def _gain(new: Metrics, old: Metrics, kind: str) -> float:
    floor = min(_floor(new, kind), _floor(old, kind))
    return _mean_at_floor(new, floor, kind) - _mean_at_floor(old, floor, kind)


def _standard_gain(new: Metrics, old: Metrics) -> float:
    """Measure one task's gain, by its check if it has one, in deviations of all those samples."""
    kind = "check" if "check/mean" in new and "check/mean" in old else "reward"
    if None in (new.get(f"{kind}/mean"), old.get(f"{kind}/mean")):
        return 0.0
    gain = _gain(new, old, kind)
    variance = (new[f"{kind}/std"] ** 2 + old[f"{kind}/std"] ** 2) / 2 + (gain / 2) ** 2
    return gain / math.sqrt(variance) if variance else 0.0


def _floor(evaluation: Metrics, kind: str = "reward") -> float:
    return min(0.0, evaluation.get(f"{kind}/min") or 0.0)


def _mean_at_floor(evaluation: Metrics, floor: float, kind: str) -> float:
    failed = evaluation.get("episodes/failed", 0)
    if not failed:
        return float(evaluation[f"{kind}/mean"])
    share = failed / (evaluation["samples"] - evaluation[f"{kind}/unscored"] + failed)
    return float(evaluation[f"{kind}/mean"] + share * (floor - _floor(evaluation, kind)))


def _warn_of_failures(metrics: Metrics) -> None:
    samples, failed = metrics["samples"], metrics.get("episodes/failed", 0)
    if failed and metrics["reward/mean"] is not None:
        log.warning(
            "%d of %d held-out episodes failed, and count as %g.", failed, samples, _floor(metrics)
        )
    elif failed and _floor(metrics) < 0:
        log.warning(
            "%d of %d held-out episodes failed. Rewards are negative here, so no score is known to "
            "be low enough for them, and no mean is given. Catch the error in the agent or "
            "environment, and return the reward that it deserves.",
            failed,
            samples,
        )
    for kind in ("reward", "check"):
        if metrics.get(f"{kind}/failed"):
            log.warning(
                "A %s failed on %d of %d held-out samples, which the mean leaves out.",
                *(kind, metrics[f"{kind}/failed"], samples),
            )
