"""The statistics of `eval`: pass@k, and the paired difference between two models."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from scipy.special import stdtrit

from afterword.rollouts.failure_scores import FAILED, failure_score, held_out_score
from afterword.rollouts.summary import Metrics, mean
from afterword.trajectory import Trajectory

RowRewards = dict[int, list[float]]  # by row of the data


def rewards_by_row(trajectories: Iterable[Trajectory]) -> RowRewards:
    """Gather each row's rewards, with FAILED for a failed episode. A row with none is left out."""
    rewards = defaultdict(list)
    for trajectory in trajectories:
        score = held_out_score(trajectory)
        if score is not None:
            rewards[trajectory.row].append(score)
    return dict(rewards)


def is_binary(rewards: RowRewards) -> bool:
    return all(reward in (0, 1) for row in rewards.values() for reward in row)


def pass_at_k(samples: int, passed: int) -> list[float]:
    """Estimate, for each k up to `samples`, the chance that one of k new samples passes.

    1 - C(samples - passed, k) / C(samples, k) is unbiased (Chen et al. 2021, arXiv 2107.03374).
    """
    estimates, all_fail = [], 1.0
    for drawn in range(samples):
        all_fail *= max(samples - passed - drawn, 0) / (samples - drawn)
        estimates.append(1 - all_fail)
    return estimates


def pass_metrics(rewards: RowRewards, samples: int, pass_reward: float) -> Metrics:
    """Average pass@k over the rows. A failed episode or an unscored sample does not pass."""
    rows = [pass_at_k(samples, sum(x >= pass_reward for x in row)) for row in rewards.values()]
    return {f"pass@{k + 1}": mean(row[k] for row in rows) for k in range(samples)}


def paired_difference(ours: RowRewards, theirs: RowRewards) -> Metrics:
    """Average the rows' differences in mean reward, with a 95% interval. A row counts once."""
    ours, theirs = _failures_counted(ours, theirs)
    rows = [row for row in ours if row in theirs]
    differences = [fmean(ours[row]) - fmean(theirs[row]) for row in rows]
    interval = None
    if len(rows) > 1 and is_binary(ours) and is_binary(theirs):
        low, high = _interval(differences, least_step=1 / max(map(len, ours.values())))
        interval = [max(low, -1.0), min(high, 1.0)]
    elif len(rows) > 1:
        interval = _interval(differences)
    return {
        "difference": mean(differences),
        "difference/interval": interval,
        "difference/prompts": len(rows),
    }


def _failures_counted(ours: RowRewards, theirs: RowRewards) -> tuple[RowRewards, RowRewards]:
    """Give both models' failed episodes one score. Where none is fair, no row is compared."""
    floor = failure_score(x for rows in (ours, theirs) for row in rows.values() for x in row)
    if floor is None:
        return {}, {}

    def counted(rows: RowRewards) -> RowRewards:
        return {index: [floor if x == FAILED else x for x in row] for index, row in rows.items()}

    return counted(ours), counted(theirs)


def _interval(differences: list[float], least_step: float = 0.0) -> list[float]:
    """Compute Student's 95% interval, with half an observation added at each of ±`least_step`.

    That is Agresti and Min's adjustment for paired proportions. Without it the interval is too
    narrow where two models differ on few prompts, and has no width where they differ on none.
    """
    count = len(differences) + bool(least_step)
    centre = math.fsum(differences) / count
    squares = math.fsum((x - centre) ** 2 for x in differences)
    if least_step:
        squares += least_step**2 + centre**2
    margin = float(stdtrit(len(differences) - 1, 0.975)) * math.sqrt(squares / (count - 1) / count)
    return [centre - margin, centre + margin]
