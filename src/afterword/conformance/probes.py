"""Read a loss's numbers (bounds, caps, weights) off its gradient, and list what it might be."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, get_args

import torch

from afterword._support import choices
from afterword.conformance.batches import UserLoss
from afterword.objectives import Objective

_ROWS, _TOKENS = 2, 3
_FARTHEST = 5.0  # log-ratio; a bound beyond it counts as none
_KL_GAP = 0.7
_KL_SLOPES = {"k1": 1, "k2": _KL_GAP, "k3": -math.expm1(-_KL_GAP), "abs": 1, "reverse": _KL_GAP}


def candidates(loss: UserLoss) -> Iterator[Objective]:
    """Yield every combination of choices, with the numbers that the probes found."""
    unit = _slope(loss, advantage=-1) - _slope(loss, advantage=0)  # one token's weight
    if not 0 < unit < math.inf:
        return
    low, high, dual = (_edge(loss, unit, *side) for side in ((-1, -1), (1, 1), (-1, 1)))
    bounds: dict[str, Any] = {
        "clip_low": low and _rounded(1 - low),
        "clip_high": high and _rounded(high - 1),
        "dual_clip": dual and _rounded(dual),
        "norm_len": round(1 / (_ROWS * unit)),
    }
    cap = (_slope(loss, advantage=-1, sampler_gap=_FARTHEST) - _slope(loss, advantage=0)) / unit
    levels: list[dict[str, Any]] = [{}]
    if not math.isclose(cap, 1, rel_tol=1e-6):
        levels = [
            {"importance_cap": _rounded(cap), "importance_level": level}
            for level in get_args(choices.Level)
        ]
    kl_slope = _slope(loss, advantage=0, ref_gap=_KL_GAP) / unit
    kls = [{"kl_estimator": k, "kl_coef": _rounded(kl_slope / x)} for k, x in _KL_SLOPES.items()]
    kls = kls if kl_slope else [{}]
    kinds = (get_args(kind) for kind in (choices.Ratio, choices.Surrogate, choices.Aggregation))
    for level, kl, ratio, surrogate, aggregation in product(levels, kls, *kinds):
        values = {"ratio": ratio, "surrogate": surrogate, "aggregation": aggregation}
        try:
            objective = Objective(**values, **level, **kl)
            used = {name: x for name, x in bounds.items() if name not in objective.unused()}
            objective = objective.override(**used)
        except ValueError:  # the numbers make no sense under these choices
            continue
        if surrogate != "clipped" or low or high or dual:
            yield objective


def _slope(
    loss: UserLoss,
    advantage: float,
    log_ratio: float = 0,
    ref_gap: float = 0,
    sampler_gap: float = 0,
) -> float:
    """Return the gradient on one token of a batch whose tokens are all alike."""
    ones = torch.ones(_ROWS, _TOKENS, dtype=torch.float64)
    old = -7 * ones
    batch = {
        "logprobs": old + log_ratio,
        "old_logprobs": old,
        "advantages": advantage * ones,
        "response_mask": ones.bool(),
        "ref_logprobs": old + log_ratio - ref_gap,
        "rollout_logprobs": old - sampler_gap,
    }
    return float(loss(batch)[1][0, 0])


def _edge(loss: UserLoss, unit: float, advantage: float, direction: int) -> float | None:
    """Find the ratio at which the gradient stops being the unclipped one, -advantage x ratio."""

    def is_unclipped(log_ratio: float) -> bool:
        slope = _slope(loss, advantage, log_ratio) - _slope(loss, 0, log_ratio)
        return math.isclose(slope, -advantage * unit * math.exp(log_ratio), rel_tol=1e-6)

    inside, outside = 0.0, direction * _FARTHEST
    if is_unclipped(outside):
        return None
    for _ in range(36):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if is_unclipped(middle) else (inside, middle)
    return math.exp(inside)


def _rounded(number: float) -> float:
    return float(f"{number:.4g}")
