"""Test whether a reward has collapsed from a level that it held, beyond what its noise explains."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import gammaln, stdtrit

from afterword.doctor.history import RunHistory, Series
from afterword.doctor.trend import between, change_in

_TAILS = (3, 10, 30)  # steps; a noisy reward shows its collapse only over many
_FEWEST_PROMPTS = 9  # over fewer, a level says more of the prompts than of the model


class Collapse(NamedTuple):
    """A reward's fall from a peak, and the step at which it began."""

    step: int
    peak: float
    level: float  # what is left


def training_collapse(history: RunHistory) -> Collapse | None:
    prompts = history.settings.get("prompts_per_step", _FEWEST_PROMPTS)
    return _collapse_in(history.series("reward/mean"), math.ceil(_FEWEST_PROMPTS / prompts))


def _collapse_in(series: Series, fewest_steps: int = 1) -> Collapse | None:
    """Find a fall from the best level that the series held to that of its latest steps."""
    steps, values = series
    for tail in _TAILS:
        if tail < fewest_steps:
            continue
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
    if not (is_sure and _is_collapse(values[:3].mean(), peak, level)):
        return None
    return None if _is_lucky_streak(values > (peak + level) / 2) else start


def _is_lucky_streak(is_high: np.ndarray) -> bool:
    """Check whether high steps are rare, and scattered much as chance would scatter them.

    This is Wald and Wolfowitz's test of runs. A sparse reward's peaks pass it, and a plateau fails.
    """
    high, low = int(is_high.sum()), int((~is_high).sum())
    streaks = int(np.count_nonzero(np.diff(is_high.astype(int), prepend=0) == 1))
    if streaks <= 1 or high > low:
        return False
    counts = np.arange(1, streaks + 1)
    ways = _log_choose(high - 1, counts - 1) + _log_choose(low + 1, counts)
    return bool(np.exp(ways - _log_choose(high + low, high)).sum() > 1e-4)


def _log_choose(n: int, k: int | np.ndarray) -> np.ndarray:
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)


def held_out_collapse(history: RunHistory) -> Collapse | None:
    """Find a fall from the best evaluation to the last."""
    scored = history.evaluations_with("reward/interval")
    if len(scored) < 2:
        return _collapse_in(history.series("eval/reward/mean"))
    means = [line["reward/mean"] for line in scored]
    peak, level = max(means), means[-1]
    change = between(scored[means.index(peak)], scored[-1])
    # Half as wide again, since the best was picked.
    if -change.size <= 1.5 * change.margin or not _is_collapse(means[0], peak, level):
        return None
    last_high = max(place for place, mean in enumerate(means) if mean >= (peak + level) / 2)
    return Collapse(scored[last_high + 1]["step"], peak, level)


def _is_collapse(start: float, peak: float, level: float) -> bool:
    """Check whether over half of the gain is lost, and over a quarter of the reward."""
    return bool(peak - level > max((peak - start) / 2, abs(peak) / 4, 1e-9))


def has_improved(history: RunHistory) -> bool:
    """Check whether the training reward rose, and has stayed up."""
    change = change_in(history.series("reward/mean"))
    return bool(change and change.rose and not training_collapse(history))
