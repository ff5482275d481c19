"""Find a reward that is being gamed: it rises while a check, which is never trained on, falls."""

from collections.abc import Iterator
from dataclasses import replace
from math import comb

from scipy.special import ndtri

from afterword._support.json_types import JsonObject
from afterword.doctor.fault_intervals import Found, Spell
from afterword.doctor.history import RunHistory, Series
from afterword.doctor.trend import SMALL_EFFECT, MetricChange, between, change_in

_CHECK = "check/mean", "check/interval"
_FALSE_ALARMS = 0.01  # at most, at one look


def check_change(history: RunHistory) -> MetricChange | None:
    """Compare the check of the last evaluation with that of the first."""
    checked = history.evaluations_with("check/interval")
    return between(checked[0], checked[-1], *_CHECK) if len(checked) > 1 else None


def reward_gamed(history: RunHistory) -> Found:
    """Find the first fall of the check over which the reward rose, unless half is made good."""
    checked, training = history.evaluations_with("check/interval"), history.series("reward/mean")
    for start, end in _falls(checked):
        if 2 * checked[-1]["check/mean"] > start["check/mean"] + end["check/mean"]:
            continue
        rise = _reward_rise(training, start, end)
        if rise:
            return Spell(end["step"]), (
                f"The reward is being gamed. From step {start['step']} to {end['step']} it "
                f"went {rise}, while the check went {between(start, end, *_CHECK)}. See what it "
                "pays for with `afterword view`, and mend it."
            )
    return None


def _falls(checked: list[JsonObject]) -> Iterator[tuple[JsonObject, JsonObject]]:
    """Yield the pairs of evaluations over which the check fell, from its start or from its peak."""
    peak = 0
    for number, end in enumerate(checked[1:], 1):
        # A run looks after each evaluation, and any two may differ by luck: Bonferroni's rule.
        widening = float(ndtri(_FALSE_ALARMS / comb(number + 1, 2)) / ndtri(0.025))
        for start in (checked[index] for index in sorted({0, peak})):
            change = between(start, end, *_CHECK)
            # With many rows, even a fall that does not matter is certain.
            matters = -change.size >= SMALL_EFFECT * (start.get("check/std") or 0)
            if matters and replace(change, margin=widening * change.margin).fell:
                yield start, end
        if end["check/mean"] > checked[peak]["check/mean"]:
            peak = number


def _reward_rise(training: Series, start: JsonObject, end: JsonObject) -> MetricChange | None:
    """Return the rise of the held-out reward between two evaluations, or else of training's."""
    is_scored = start.get("reward/interval") and end.get("reward/interval")
    held_out = between(start, end) if is_scored else None
    if held_out and held_out.rose:
        return held_out
    within = (training.steps > start["step"]) & (training.steps <= end["step"])
    change = change_in(Series(training.steps[within], training.values[within]))
    # A reward that does not rise on held-out rows agrees with the check: that is overfitting.
    if change and change.rose and not (held_out and held_out.size < change.size / 4):
        return change
    return None
