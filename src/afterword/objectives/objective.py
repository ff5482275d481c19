"""An algorithm as data: one value for each independent choice."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_origin

from afterword._support.choices import (
    Advantage,
    Aggregation,
    KLEstimator,
    KLPlacement,
    Level,
    Ratio,
    Surrogate,
)
from afterword.errors import UsageError, suggestion
from afterword.objectives._tensors import check_choice

_EXCLUSIVE_MINIMA = {
    "clip_low": 0,
    "clip_high": 0,
    "dual_clip": 1,
    "importance_cap": 0,
    "norm_len": 0,
    "value_clip": 0,
}


@dataclass(frozen=True, kw_only=True)
class Objective:
    """A policy-gradient objective. A bound of None is switched off."""

    advantage: Advantage = "group"
    normalize_advantages: bool = True
    gamma: float = 0.99
    lam: float = 0.95
    ratio: Ratio = "token"
    surrogate: Surrogate = "clipped"
    clip_low: float | None = 0.2
    clip_high: float | None = 0.2
    dual_clip: float | None = None
    importance_cap: float | None = None
    importance_level: Level = "token"
    aggregation: Aggregation = "token_mean"
    norm_len: int | None = None
    kl_coef: float = 0.0
    kl_estimator: KLEstimator = "k2"
    kl_placement: KLPlacement = "loss"
    value_coef: float = 0.5
    value_clip: float | None = None
    entropy_coef: float = 0.0
    unlikelihood_coef: float = 0.0  # of an advantage that needs the sampler's log-probs

    def __post_init__(self) -> None:
        for field in fields(self):
            if get_origin(field.type) is Literal:
                check_choice(field.name, getattr(self, field.name), field.type)
        for name, minimum in _EXCLUSIVE_MINIMA.items():
            value = getattr(self, name)
            if value is not None and not minimum < value < math.inf:
                raise UsageError(f"{name} must be finite and above {minimum}; found {value}.")
        for name in ("kl_coef", "value_coef", "entropy_coef", "unlikelihood_coef"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise UsageError(f"{name} must be finite and not negative; found {value}.")
        for name in ("gamma", "lam"):
            if not 0 <= (value := getattr(self, name)) <= 1:
                raise UsageError(f"{name} must be from 0 to 1; found {value}.")
        if self.kl_estimator == "reverse" and self.kl_placement == "reward":
            raise UsageError("kl_estimator 'reverse' is only a gradient; in the reward, use 'k1'.")

    def override(self, **changes: Any) -> "Objective":
        """Return a copy with some choices changed.

        A change that would have no effect is refused.
        """
        names = [field.name for field in fields(self)]
        for name in changes:
            if name not in names:
                raise UsageError(f"Unknown choice {name!r}. {suggestion(name, names)}")
        changed = replace(self, **changes)
        for name, need in changed.unused().items():
            if changes.get(name) is not None:
                raise UsageError(f"{name} would be ignored: it needs {need}.")
        return changed

    def unused(self) -> dict[str, str]:
        """Return the fields that other choices leave without effect, each with what it needs."""
        clips = self.surrogate in ("clipped", "cispo")
        is_standard = self.advantage == "group" and self.normalize_advantages
        has_critic = self.advantage == "gae"
        conditions = [
            (
                "unlikelihood_coef",
                is_standard or has_critic,
                "advantage 'group', normalised, or 'gae'",
            ),
            ("gamma lam value_coef value_clip", has_critic, "advantage 'gae'"),
            ("ratio", self.surrogate != "reinforce", "a surrogate other than 'reinforce'"),
            ("clip_low clip_high", clips, "surrogate 'clipped' or 'cispo'"),
            ("dual_clip", self.surrogate == "clipped", "surrogate 'clipped'"),
            ("importance_level", self.importance_cap is not None, "an importance_cap"),
            ("norm_len", self.aggregation == "fixed_length", "aggregation 'fixed_length'"),
            ("kl_estimator kl_placement", self.kl_coef > 0, "a kl_coef above 0"),
        ]
        return {
            name: need for names, used, need in conditions if not used for name in names.split()
        }

    def choices(self) -> dict[str, Any]:
        """Return the fields that have an effect."""
        unused = self.unused()
        return {name: value for name, value in vars(self).items() if name not in unused}
