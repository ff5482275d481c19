"""A batch of trajectories as numbers, and as lines for people to read."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np
from scipy.special import stdtrit

from afterword.trajectory import Trajectory

Metrics = dict[str, Any]


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def by_group(rows: Iterable[Trajectory]) -> list[list[Trajectory]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.group].append(row)
    return list(groups.values())


def is_tied(group: Sequence[Trajectory]) -> bool:
    return len({row.reward for row in group} - {None}) < 2


def summarise(rows: Sequence[Trajectory]) -> Metrics:
    rewards = [row.reward for row in rows if row.reward is not None]
    parts = sorted({name for row in rows for name in row.reward_parts})
    return {
        "reward/mean": mean(rewards),
        "reward/std": pstdev(rewards) if rewards else None,
        "reward/unscored": len(rows) - len(rewards),
        **{f"rewards/{name}": mean(row.reward_parts.get(name) for row in rows) for name in parts},
        **{
            f"reward/{name}/abstained": mean(row.reward_parts.get(name, 0) is None for row in rows)
            for name in parts
        },
        "entropy": mean(entropy for row in rows for entropy in row.sampler_entropies),
        "length/mean": mean(len(row.action_ids) for row in rows),
        "length/truncated": mean(row.finish == "length" for row in rows),
        "length/correlation": _length_correlation(rows),
        "repetition": mean(_repetition(row.action_ids) for row in rows),
        **(
            {"turns/mean": mean(row.notes["turns"] for row in rows)}
            if "turns" in rows[0].notes
            else {}
        ),
        "tokens/sampled": sum(len(row.action_ids) for row in rows),
    }


def reward_interval(rows: Sequence[Trajectory]) -> list[float] | None:
    """A 95% interval for the mean reward. Samples of one prompt count as one observation."""
    scored = [row for row in rows if row.reward is not None]
    groups = [[row.reward or 0.0 for row in group] for group in by_group(scored)]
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


def sample_line(row: Trajectory) -> dict[str, Any]:
    return {
        "prompt": row.prompt,
        "completion": row.completion,
        "reward": row.reward,
        "finish": row.finish,
        "group": row.group,
        "rewards": row.reward_parts,
        **({"notes": row.notes} if row.notes else {}),
    }


def _repetition(ids: Sequence[int], size: int = 3) -> float:
    """The share of a row's runs of three tokens that occurred earlier in it."""
    runs = [tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def _length_correlation(rows: Sequence[Trajectory]) -> float | None:
    """Of length with reward, both measured from their group's mean."""
    groups = by_group(row for row in rows if row.reward is not None)
    pairs = [
        np.array([(len(row.action_ids), row.reward) for row in group])
        for group in groups
        if not is_tied(group)
    ]
    centred = np.concatenate([x - x.mean(0) for x in pairs]) if pairs else np.zeros((1, 2))
    scale = np.linalg.norm(centred, axis=0).prod()
    return float(centred.prod(1).sum() / scale) if scale else None
