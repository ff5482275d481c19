"""What a failed episode counts as, in training and in held-out scores."""

import math
from collections.abc import Iterable, Sequence

from afterword.trajectory import Trajectory

FAILED = -math.inf  # a failed episode's held-out score, until `failure_score` gives it a number
# Negative rewards have no known floor. The lowest one seen stands in for it up to this share.
MOST_FAILED_WITHOUT_FLOOR = 0.05


def score_crashes(groups: Sequence[Sequence[Trajectory]]) -> None:
    """Give each episode that crashed after the model's reply a reward below its group's mean.

    If no episode of the batch was scored, the agent or environment is more likely at fault than
    the model, and the crashes stay unscored.
    """
    of_batch = [x.reward for group in groups for x in group if x.reward is not None]
    if not of_batch:
        return
    for group in groups:
        rewards = [x.reward for x in group if x.reward is not None] or of_batch
        lowest = min(0.0, *rewards)
        if lowest == max(rewards):  # a tie would teach nothing
            lowest -= 1
        for trajectory in group:
            if trajectory.notes.get("crashed"):
                trajectory.reward = lowest


def held_out_score(trajectory: Trajectory, part: str | None = None) -> float | None:
    """Return a sample's reward, or one named part of it; FAILED if its episode failed."""
    if "failure" in trajectory.notes:
        return FAILED
    return trajectory.reward if part is None else trajectory.reward_parts.get(part)


def failure_score(scores: Iterable[float | None]) -> float | None:
    """Return what FAILED counts as among these scores; None if any number could flatter."""
    known = [score for score in scores if score is not None]
    finished = [score for score in known if score != FAILED]
    if not finished:
        return None
    floor, failed = min(0.0, *finished), len(known) - len(finished)
    return None if floor < 0 and failed > MOST_FAILED_WITHOUT_FLOOR * len(known) else floor


def with_failures_counted(scores: Sequence[float | None]) -> list[float | None]:
    """Replace each FAILED by its number; where there is none, no score counts."""
    floor = failure_score(scores)
    if floor is None:
        return [None] * len(scores)
    return [floor if score == FAILED else score for score in scores]
