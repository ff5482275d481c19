"""Test whether a reward has risen, fallen or stayed flat, beyond what its noise explains."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from scipy.special import stdtrit

from afterword._support.json_types import JsonObject
from afterword.doctor.history import RunHistory, Series

_FEWEST_STEPS = 6
_OPENINGS = (30, 10, 3)  # steps; what is learnt within them hardly shows in the first third
SMALL_EFFECT = 0.2  # standard deviations, by Cohen's convention


@dataclass(frozen=True)
class MetricChange:
    """A metric's change between two points of a run, with its 95% margin."""

    before: float
    after: float
    margin: float  # half of the difference's 95% interval

    @property
    def size(self) -> float:
        return self.after - self.before

    @property
    def rose(self) -> bool:
        return self.size > self.margin + 1e-9 * abs(self.before)

    @property
    def fell(self) -> bool:
        return (-self).rose

    def __neg__(self) -> "MetricChange":
        return MetricChange(-self.before, -self.after, self.margin)

    def __str__(self) -> str:
        low, high = self.size - self.margin, self.size + self.margin
        return (
            f"from {self.before:.3g} to {self.after:.3g} "
            f"(95% interval of the change: {low:+.2g} to {high:+.2g})"
        )


def change_in(series: Series) -> MetricChange | None:
    """Compare the last third of the steps with the first, or with the very first steps."""
    if len(series.values) < _FEWEST_STEPS:
        return None
    count = len(series.values) // 3
    first, last = series.values[:count], series.values[-count:]
    error = math.sqrt((first.var(ddof=1) + last.var(ddof=1)) / count)
    margin = float(stdtrit(2 * count - 2, 0.975)) * error
    change = MetricChange(float(first.mean()), float(last.mean()), margin)
    if change.rose or change.fell:
        return change
    for steps in (x for x in _OPENINGS if x < count):
        opening = series.values[:steps]
        # A few steps may agree by chance, so they are taken to be as noisy as any others.
        variance = max(first.var(ddof=1), last.var(ddof=1))
        error = math.sqrt(variance / steps + last.var(ddof=1) / count)
        # Strict, since this is a second look.
        if abs(last.mean() - opening.mean()) > stdtrit(count - 1, 0.9995) * error > 0:
            margin = float(stdtrit(count - 1, 0.975)) * error
            return MetricChange(float(opening.mean()), float(last.mean()), margin)
    return change


def gain_that_matters(history: RunHistory, name: str = "reward/mean") -> float:
    """Return the least change of a metric that counts: a fifth of its spread between samples."""
    source = "" if len(history.series(name).values) else "eval/"
    means, spreads = (history.series(source + x).values for x in (name, "reward/std"))
    if not len(means):
        return 0.0
    if name == "reward/mean" and len(spreads):
        spread = math.sqrt((spreads**2).mean() + means.var())
    elif name != "teacher/kl" and means.min() >= 0 and means.max() <= 1:  # a rate of success
        spread = math.sqrt(means.mean() * (1 - means.mean()))
    else:
        spread = max(abs(means.mean()) / 2, means.std())
    return SMALL_EFFECT * spread


def is_flat(changes: Iterable[MetricChange | None], gain: float) -> bool:
    """Check that one of the measures rules out a rise by `gain`, and that none points to it."""
    known = [change for change in changes if change]
    gain += 1e-9
    return any(x.size + x.margin <= gain for x in known) and all(x.size <= gain for x in known)


def held_out_change(
    history: RunHistory, name: str = "reward/mean", interval: str = "reward/interval"
) -> MetricChange | None:
    """Compare the last evaluation with the first.

    Treating them as independent errs on the wide side.
    """
    scored = history.evaluations_with(interval)
    if len(scored) < 2:
        return change_in(history.series(f"eval/{name}"))
    return between(scored[0], scored[-1], name, interval)


def between(
    before: JsonObject,
    after: JsonObject,
    name: str = "reward/mean",
    interval: str = "reward/interval",
) -> MetricChange:
    low, high = sorted((before, after), key=lambda line: line[name])
    # The intervals may be lopsided, and it is the sides facing each other that decide.
    margin = math.hypot(low[interval][1] - low[name], high[name] - high[interval][0])
    return MetricChange(before[name], after[name], margin)
