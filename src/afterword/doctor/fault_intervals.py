"""Find stretches of steps over which a metric was bad on average. One bad batch is not a fault."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from afterword.doctor.history import RunHistory


class Spell(NamedTuple):
    """A stretch of steps over which a fault held."""

    step: int  # its first
    value: float = 0.0  # the running mean at its end
    until: int | None = None  # its last step, unless it goes on


Found = tuple[Spell, str] | None  # when a fault held, and what to try


def latest_spell(
    history: RunHistory,
    name: str,
    is_bad: Callable[[np.ndarray], np.ndarray],
    window: int = 5,
    fewest: int | None = None,
) -> Spell | None:
    """Find the last stretch over which the running mean of `name` was bad, ended or not."""
    steps, values = history.series(name)
    if not len(values):
        return None
    # The first means are over fewer steps, just as they were while the run was that short.
    counts = np.minimum(np.arange(1, len(values) + 1), window)
    means = np.convolve(values, np.ones(window))[: len(values)] / counts
    bad = is_bad(means) & (counts >= min(window, fewest or fewest_steps(history)))
    if not bad.any():
        return None
    end = int(np.flatnonzero(bad)[-1])
    first = int(np.flatnonzero(~bad[:end]).max(initial=-1)) + 1
    start = first + 1 - counts[first]
    start += is_bad(values[start : end + 1]).argmax()
    until = None if end == len(values) - 1 else int(steps[end])
    return Spell(int(steps[start]), float(means[end]), until)


def fewest_steps(history: RunHistory) -> int:
    """Return how many steps a fault must last to be reported."""
    return min(3, history.settings.get("steps", 3))


def starting_value(history: RunHistory, name: str) -> float:
    """Average a metric's first two values; return 0 if it has none."""
    values = history.series(name).values
    return float(values[:2].mean()) if len(values) else 0.0
