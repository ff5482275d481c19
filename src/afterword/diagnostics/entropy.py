"""The policy's entropy, and whether a series such as it drifts or jumps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from afterword.errors import UsageError
from afterword.objectives._tensors import check_tokens

_MOST_PAIRED = 1000  # points; the slope looks at all their pairs


@dataclass(frozen=True)
class Trend:
    """A series' drift and its likeliest shift in level, each with a p-value."""

    slope: float  # per step: the median over pairs of points (Theil-Sen)
    p_value: float  # of a drift this strong, in either direction
    change_point: int  # the index of the last point before the likeliest shift in level
    change_p_value: float


def mean_entropy(
    response_mask: Tensor, *, entropies: Tensor | None = None, logprobs: Tensor | None = None
) -> float:
    """Return nats per action: exact from `entropies`, or estimated from sampled `logprobs`.

    The estimate is unbiased only if this policy drew the tokens, with no top-k or top-p.
    """
    check_tokens(response_mask, entropies=entropies, logprobs=logprobs)
    if entropies is not None:
        return float(entropies[response_mask].mean())
    if logprobs is None:
        raise UsageError("Pass entropies or logprobs.")
    return float(-logprobs[response_mask].mean())


def trend(series: Sequence[float] | Tensor, *, permutations: int = 999, seed: int = 0) -> Trend:
    """Test by permutation for a drift (covariance with time) and a shift (the largest CUSUM).

    Null: the points are exchangeable. Each p-value is then uniform, whatever their distribution.
    """
    values = np.asarray(series.tolist() if isinstance(series, Tensor) else series, dtype=float)
    if values.ndim != 1 or len(values) < 3 or not np.isfinite(values).all():
        raise UsageError(f"series must hold 3 or more finite numbers; found {values.shape}.")
    centred, times = values - values.mean(), np.arange(len(values))

    def statistics(points: np.ndarray) -> np.ndarray:
        return np.array([abs(points @ (times - times.mean())), np.abs(points.cumsum()).max()])

    generator = np.random.default_rng(seed)
    observed = statistics(centred) * (1 - 1e-12)  # so that rounding does not break a tie
    beaten = np.sum(
        [statistics(generator.permutation(centred)) >= observed for _ in range(permutations)],
        axis=0,
    )
    drift, shift = (1 + beaten) / (1 + permutations)
    kept = times[:: -(-len(values) // _MOST_PAIRED)]
    first, second = (kept[index] for index in np.triu_indices(len(kept), 1))
    slope = np.median((values[second] - values[first]) / (second - first))
    return Trend(float(slope), float(drift), int(np.abs(centred.cumsum()).argmax()), float(shift))
