"""Summarise a batch of trajectories as metrics, and as lines of the samples log."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np
from scipy.special import stdtrit

from afterword.engine.failed_groups import failed_groups
from afterword.trajectory import Trajectory

Metrics = dict[str, Any]


def mean(values: Iterable[float | None]) -> float | None:
    """Average the values that are not None; return None if there are none."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def by_group(trajectories: Iterable[Trajectory]) -> list[list[Trajectory]]:
    groups = defaultdict(list)
    for trajectory in trajectories:
        groups[trajectory.group].append(trajectory)
    return list(groups.values())


def is_tied(group: Sequence[Trajectory]) -> bool:
    """Check whether a group has fewer than two distinct rewards."""
    return len({x.reward for x in group} - {None}) < 2


def group_metrics(groups: Sequence[Sequence[Trajectory]]) -> Metrics:
    """Compute the shares of groups that are lost or failed, and of the unlost that are tied."""
    if all(len(group) < 2 for group in groups):
        return {"groups/tied": None}
    compared = [group for group in groups if not _is_lost(group)]
    return {
        "groups/tied": mean(map(is_tied, compared)),
        "groups/failed": len(failed_groups([x for g in compared for x in g])) / len(groups),
        "groups/lost": (len(groups) - len(compared)) / len(groups),
    }


def _is_lost(group: Sequence[Trajectory]) -> bool:
    """Check whether failures and abstentions have left a group nothing to compare."""
    scored = [x for x in group if x.reward is not None]
    return len(scored) < 2 or all("failure" in x.notes for x in scored)


def summarise(trajectories: Sequence[Trajectory]) -> Metrics:
    """Compute a batch's reward, entropy, length and token metrics."""
    rewards = [x.reward for x in trajectories if x.reward is not None]
    return {
        "reward/mean": mean(rewards),
        "reward/std": pstdev(rewards) if rewards else None,
        "reward/unscored": len(trajectories) - len(rewards),
        "reward/failed": sum("failed_rewards" in x.notes for x in trajectories),
        **_part_metrics(trajectories),
        **_logged_metrics([x.notes["logged"] for x in trajectories if "logged" in x.notes]),
        "entropy": mean(entropy for x in trajectories for entropy in x.sampler_entropies),
        "length/mean": mean(len(x.action_ids) for x in trajectories),
        "length/truncated": mean(x.finish == "length" for x in trajectories),
        "length/correlation": _length_correlation(trajectories),
        "repetition": mean(_repetition(x.action_ids) for x in trajectories),
        **_episode_metrics([x.notes for x in trajectories if "turns" in x.notes]),
        "tokens/sampled": sum(len(x.action_ids) for x in trajectories),
        "tokens/prefilled": sum(x.prefilled for x in trajectories),
    }


def reward_interval(trajectories: Sequence[Trajectory]) -> list[float] | None:
    """Compute a 95% interval for the mean reward. A prompt's samples count as one observation."""
    scored = [x for x in trajectories if x.reward is not None]
    groups = [[x.reward or 0.0 for x in group] for group in by_group(scored)]
    if len(groups) < 2:
        return None
    centre = sum(map(sum, groups)) / len(scored)
    squares = sum((sum(group) - centre * len(group)) ** 2 for group in groups)
    error = math.sqrt(squares * len(groups) / (len(groups) - 1)) / len(scored)
    quantile = float(stdtrit(len(groups) - 1, 0.975))
    if not all(0 <= reward <= 1 for group in groups for reward in group):
        return [centre - quantile * error, centre + quantile * error]
    # Wilson's interval, at the effective number of samples. It stays within 0 and 1, and has a
    # width even where every answer is right or every answer is wrong.
    spread = centre * (1 - centre)
    weight = quantile**2 * (error**2 / spread if spread else 1 / len(groups))
    margin = math.sqrt(weight * spread + weight**2 / 4)
    low, high = ((centre + weight / 2 + side * margin) / (1 + weight) for side in (-1, 1))
    return [max(low, 0.0), min(high, 1.0)]


def sample_line(trajectory: Trajectory) -> dict[str, Any]:
    """Return a trajectory's record for the samples log."""
    return {
        **({"task": trajectory.task} if trajectory.task else {}),
        "row": trajectory.row,
        "prompt": trajectory.prompt,
        "completion": trajectory.completion,
        "reward": trajectory.reward,
        "finish": trajectory.finish,
        "group": trajectory.group,
        "rewards": trajectory.reward_parts,
        **({"check": trajectory.check} if trajectory.check_parts else {}),
        **({"messages": trajectory.messages} if trajectory.messages else {}),
        **({"tools": trajectory.tools} if trajectory.tools else {}),
        **({"notes": trajectory.notes} if trajectory.notes else {}),
    }


def _part_metrics(trajectories: Sequence[Trajectory]) -> Metrics:
    """Compute each reward's mean, and the shares of completions that it did not score."""
    metrics: Metrics = {}
    groups = by_group(x for x in trajectories if "failed_rewards" not in x.notes)
    for name in sorted({name for x in trajectories for name in x.reward_parts}):
        metrics[f"rewards/{name}"] = mean(x.reward_parts.get(name) for x in trajectories)
        metrics[f"reward/{name}/abstained"] = mean(_lacks(x, name) for x in trajectories)
        uneven = sum(_uneven_abstentions(group, name) for group in groups)
        metrics[f"reward/{name}/abstained_unevenly"] = uneven / len(trajectories)
        failed = mean(name in x.notes.get("failed_rewards", ()) for x in trajectories)
        if failed:
            metrics[f"reward/{name}/failed"] = failed
    return metrics


def _lacks(trajectory: Trajectory, name: str) -> bool:
    return trajectory.reward_parts.get(name, 0) is None


def _uneven_abstentions(group: Sequence[Trajectory], name: str) -> int:
    """Count a reward's abstentions in a group, if it gave any other member a number."""
    if all(x.reward_parts.get(name) is None for x in group):
        return 0
    return sum(_lacks(x, name) for x in group)


def _logged_metrics(logged: list[dict[str, float]]) -> Metrics:
    """Average the numbers that rewards reported beside their scores."""
    names = sorted({name for numbers in logged for name in numbers})
    return {f"logged/{name}": mean(x.get(name) for x in logged) for name in names}


def _episode_metrics(notes: list[dict[str, Any]]) -> Metrics:
    """Summarise episodes' turns and failures, and any forks and tool calls."""
    if not notes:
        return {}
    metrics = {
        "turns/mean": mean(x["turns"] for x in notes),
        "episodes/failed": sum("failure" in x for x in notes),
        "episodes/crashed": sum("crashed" in x for x in notes),
    }
    built = [x for x in notes if {"forks", "tool_calls", "tool_failures"} <= x.keys()]
    if built:
        calls = sum(x["tool_calls"] for x in built)
        later = sum(max(x["turns"] - 1, 0) for x in built)
        metrics["turns/forked"] = sum(x["forks"] for x in built) / max(later, 1)
        metrics["tools/calls"] = calls / len(built)
        tried = calls - sum(x.get("tool_calls_not_run", 0) for x in built)
        metrics["tools/failed"] = sum(x["tool_failures"] for x in built) / max(tried, 1)
    return metrics


def _repetition(ids: Sequence[int], size: int = 3) -> float:
    """Return the share of a sequence's trigrams that occurred earlier in it."""
    runs = [tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def _length_correlation(trajectories: Sequence[Trajectory]) -> float | None:
    """Correlate length with reward, both measured from their group's mean."""
    groups = by_group(x for x in trajectories if x.reward is not None)
    pairs = [
        np.array([(len(x.action_ids), x.reward) for x in group])
        for group in groups
        if not is_tied(group)
    ]
    centred = np.concatenate([x - x.mean(0) for x in pairs]) if pairs else np.zeros((1, 2))
    scale = np.linalg.norm(centred, axis=0).prod()
    return float(centred.prod(1).sum() / scale) if scale else None
