"""Run every check on a run's history, and list the faults found."""

import re
from dataclasses import dataclass

from afterword.doctor.checks import CHECKS
from afterword.doctor.history import RunHistory

# Entropy that comes back after a collapse is mostly noise, so what was lost stays lost.
_LASTING = {"entropy_collapse"}
# A student is meant to be as terse, sharp or repetitive as its teacher, and follows no reward.
_OF_A_STUDENT = {"reward_collapse"}


@dataclass(frozen=True)
class Finding:
    """A fault of a run: its kind, its first step, and what to try."""

    kind: str
    step: int
    message: str
    until: int | None = None  # the last step at which it held, if it no longer does


def findings(history: RunHistory) -> list[Finding]:
    """List the faults that still matter at the latest step."""
    return [x for x in all_findings(history) if x.until is None or x.kind in _LASTING]


def all_findings(history: RunHistory) -> list[Finding]:
    """List the faults of the latest stage, including those that have passed."""
    history = history.latest_stage()
    found = []
    for kind, check in CHECKS.items():
        result = check(history) if kind in _OF_A_STUDENT or not history.distills else None
        if result:
            spell, message = result
            if history.settings.get("lr") == "auto":  # there is then no rate to lower
                message = re.sub(r"\blr\b", "step_kl", message)
            found.append(Finding(kind, spell.step, message, spell.until))
    return found
