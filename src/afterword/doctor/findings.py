"""Run every check on a run's history, and list the faults found."""

import re
from dataclasses import dataclass

from afterword.doctor.checks import CHECKS
from afterword.doctor.history import RunHistory
from afterword.doctor.tasks import task_histories

# Entropy that comes back after a collapse is mostly noise, so what was lost stays lost.
_LASTING = {"entropy_collapse"}
# A student is meant to be as terse, sharp or repetitive as its teacher, and follows no reward.
_OF_A_STUDENT = {"reward_collapse"}
# These read the metrics of updates, which all tasks share. The others go by task.
_OF_THE_RUN = {"runaway_kl", "sampler_mismatch", "stale_replay", "stale_samples", "long_waits"}
_OF_THE_RUN |= {"heavy_clipping", "weak_critic", "no_thinking_spans"}


@dataclass(frozen=True)
class Finding:
    """A fault of a run: its kind, its first step, and what to try."""

    kind: str
    step: int
    message: str
    until: int | None = None  # the last step at which it held, if it no longer does
    task: str | None = None  # if it is a fault of one task among several

    @property
    def still_matters(self) -> bool:
        return self.until is None or self.kind in _LASTING


def findings(history: RunHistory) -> list[Finding]:
    """List the faults that still matter at the latest step."""
    return [finding for finding in all_findings(history) if finding.still_matters]


def all_findings(history: RunHistory) -> list[Finding]:
    """List the faults of the latest stage, including those that have passed."""
    history = history.latest_stage()
    tasks = task_histories(history)
    found = []
    for kind in CHECKS:
        if history.distills and kind not in _OF_A_STUDENT:
            continue
        if tasks and kind not in _OF_THE_RUN:
            found += [_finding(kind, own, name) for name, own in tasks.items()]
        else:
            found.append(_finding(kind, history))
    return list(filter(None, found))


def _finding(kind: str, history: RunHistory, task: str | None = None) -> Finding | None:
    result = CHECKS[kind](history)
    if not result:
        return None
    spell, message = result
    if history.settings.get("lr") == "auto":  # there is then no rate to lower
        message = re.sub(r"\blr\b", "step_kl", message)
    if task:
        message = f"In the task {task}: {message}"
    return Finding(kind, spell.step, message, spell.until, task)
