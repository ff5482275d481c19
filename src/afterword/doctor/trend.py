"""Test whether a reward has risen, fallen or collapsed, beyond what its noise explains."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import stdtrit

from afterword.doctor.history import History, Series

_FEWEST_STEPS = 6
_TAILS = (3, 10, 30)  # steps; a noisy reward shows its collapse only over many


@dataclass(frozen=True)
class Change:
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
        return Change(-self.before, -self.after, self.margin).rose

    def __str__(self) -> str:
        low, high = self.size - self.margin, self.size + self.margin
        return (
            f"from {self.before:.3g} to {self.after:.3g} "
            f"(95% interval of the change: {low:+.2g} to {high:+.2g})"
        )


class Collapse(NamedTuple):
    """A reward's fall from a peak, and the step at which it began."""

    step: int
    peak: float
    level: float  # what is left


def change_in(series: Series) -> Change | None:
    """Compare the last third of the steps with the first, by Student's t."""
    if len(series.values) < _FEWEST_STEPS:
        return None
    count = len(series.values) // 3
    first, last = series.values[:count], series.values[-count:]
    error = math.sqrt((first.var(ddof=1) + last.var(ddof=1)) / count)
    margin = float(stdtrit(2 * count - 2, 0.975)) * error
    return Change(float(first.mean()), float(last.mean()), margin)


def held_out_change(
    history: History, name: str = "reward/mean", interval: str = "reward/interval"
) -> Change | None:
    """Compare the last evaluation with the first.

    Treating them as independent errs on the wide side.
    """
    scored = [line for line in history.evaluations if line.get(interval)]
    if len(scored) < 2:
        return change_in(history.series(f"eval/{name}"))
    return _between(scored[0], scored[-1], name, interval)


def _between(
    before: dict[str, Any],
    after: dict[str, Any],
    name: str = "reward/mean",
    interval: str = "reward/interval",
) -> Change:
    low, high = sorted((before, after), key=lambda line: line[name])
    # The intervals may be lopsided, and it is the sides facing each other that decide.
    margin = math.hypot(low[interval][1] - low[name], high[name] - high[interval][0])
    return Change(before[name], after[name], margin)


def collapse_in(series: Series) -> Collapse | None:
    """Find a fall from the best level that the series held to that of its latest steps."""
    steps, values = series
    for tail in _TAILS:
        if len(values) < 2 * tail:
            break
        for window in (5, 3) if tail == _TAILS[0] else (tail,):
            if (start := _plateau_above(values, tail, window)) is not None:
                peak, level = np.median(values[start : start + window]), values[-tail:].mean()
                # It begins where the steps from then on lie furthest below half way.
                shortfall = np.cumsum(((peak + level) / 2 - values[start:])[::-1])
                return Collapse(int(steps[-1 - shortfall.argmax()]), float(peak), float(level))
    return None


def _plateau_above(values: np.ndarray, tail: int, window: int) -> int | None:
    """Find where the best `window` steps start, if the last `tail` have collapsed from there."""
    earlier, latest = values[:-tail], values[-tail:]
    if len(earlier) < window:
        return None
    windows = sliding_window_view(earlier, window)
    # Medians, so that neither one lucky batch nor one bad one counts.
    start = int(np.minimum(np.median(windows, axis=1), windows.mean(axis=1)).argmax())
    peak, level = np.median(windows[start]), np.quantile(latest, 0.75, method="higher")
    if np.quantile(windows[start], 0.25, method="lower") <= level:
        return None
    # The noise is that from step to step around the peak, less the rise to it and the fall.
    jumps = np.abs(np.sort(np.diff(values[max(start - 10, 0) :]))[1:-1])
    error = math.sqrt((jumps**2).mean() / 2 * (1 / window + 1 / tail))
    # The test is strict, since the best window was picked and every step is looked at.
    margin = stdtrit(len(jumps), 1 - 1e-4 / len(values)) * error
    # A sparse reward moves by whole successes, and to lose two a step is chance.
    if np.count_nonzero(jumps) > 2:
        margin = max(margin, 2.1 * jumps[jumps > 0].min())
    is_sure = peak - latest.mean() > margin
    return start if is_sure and _is_collapse(values[:3].mean(), peak, level) else None


def held_out_collapse(history: History) -> Collapse | None:
    """Find a fall from the best evaluation to the last."""
    scored = [line for line in history.evaluations if line.get("reward/interval")]
    if len(scored) < 2:
        return collapse_in(history.series("eval/reward/mean"))
    means = [line["reward/mean"] for line in scored]
    peak, level = max(means), means[-1]
    change = _between(scored[means.index(peak)], scored[-1])
    # Half as wide again, since the best was picked.
    if -change.size <= 1.5 * change.margin or not _is_collapse(means[0], peak, level):
        return None
    last_high = max(place for place, mean in enumerate(means) if mean >= (peak + level) / 2)
    return Collapse(scored[last_high + 1]["step"], peak, level)


def _is_collapse(start: float, peak: float, level: float) -> bool:
    """Check whether over half of the gain is lost, and over a quarter of the reward."""
    return bool(peak - level > max((peak - start) / 2, abs(peak) / 4, 1e-9))


def has_improved(history: History) -> bool:
    """Check whether the training reward rose, and has stayed up."""
    rewards = history.series("reward/mean")
    return bool((change := change_in(rewards)) and change.rose and not collapse_in(rewards))
