"""Notice a run that has stopped learning from its batches, and say why."""

import logging
from collections import Counter

from afterword.errors import RunError
from afterword.rollouts.summary import by_group
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)

_MOST_IDLE_STEPS = 5


class StallMonitor:
    """A monitor of steps that made no update, which warns and at last stops the run."""

    def __init__(self) -> None:
        self.idle_steps = 0  # in a row, with nothing to learn from
        self._cause = "every completion was unscored or left out of the loss"
        self._abstainers: set[str] = set()

    def note(self, step: int, trajectories: list[Trajectory], gradients: int, finite: int) -> None:
        """Record how many gradients a step made and how many were finite, and warn of faults."""
        self.idle_steps = 0 if gradients else self.idle_steps + 1
        if finite < gradients:
            self._cause = "the gradient was not finite. Look for a huge reward or a faulty loss"
            log.warning("Step %d had a gradient that was not finite; it was not applied.", step)
        if not gradients:
            self._cause = _why_idle(trajectories)
            log.warning("Step %d made no update: %s.", step, self._cause)
        for name in sorted(_uneven_abstainers(trajectories) - self._abstainers):
            self._abstainers.add(name)
            log.warning(
                "The reward %s abstained on some completions of a group and scored others. In the "
                "sum, None counts as 0 against them. Return a number for each, or None from every "
                "reward. reward/%s/abstained_unevenly is their share.",
                name,
                name,
            )

    def check_step(self) -> None:
        """Stop the run after too many consecutive steps with no update."""
        if self.idle_steps >= _MOST_IDLE_STEPS:
            raise RunError(
                f"No update was made in {self.idle_steps} steps in a row: {self._cause}."
            )

    def check_end(self, updates: int) -> None:
        """Fail a run that never made an update."""
        if not updates:
            raise RunError(f"No update was made: {self._cause}.")


def _why_idle(trajectories: list[Trajectory]) -> str:
    if any(x.reward is not None for x in trajectories):
        return (
            "every scored completion was cut off, and mask_truncated leaves those out. "
            "Raise max_new_tokens"
        )
    causes = []
    if failures := Counter(x.notes["failure"] for x in trajectories if "failure" in x.notes):
        causes.append(f"{failures.total()} episodes failed ({failures.most_common(1)[0][0]})")
    failed = {n: why for x in trajectories for n, why in x.notes.get("failed_rewards", {}).items()}
    causes += [f"the reward {name} failed ({why})" for name, why in failed.items()]
    silent = {n for x in trajectories for n, r in x.reward_parts.items() if r is None}
    if names := sorted(silent - failed.keys()):
        causes.append(f"the reward {' and '.join(names)} returned None")
    return ", as ".join(filter(None, ["every completion was unscored", " and ".join(causes)]))


def _uneven_abstainers(trajectories: list[Trajectory]) -> set[str]:
    """Find the rewards that gave None to only some of a group's scored completions."""
    names = set()
    for group in by_group(x for x in trajectories if x.reward is not None):
        parts = [(name, r is None) for x in group for name, r in x.reward_parts.items()]
        names |= {n for n, absent in parts if absent} & {n for n, absent in parts if not absent}
    return names
