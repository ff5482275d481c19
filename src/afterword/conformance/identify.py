"""Say which preset a loss equals, or in which choices it differs from the nearest."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from afterword._support.choices import PRESET_NAMES
from afterword.conformance.batches import UserLoss, is_close, ragged_batches, result_of
from afterword.conformance.probes import candidates
from afterword.objectives import Objective
from afterword.objectives.loss import OUTSIDE_THE_LOSS, scalar_loss
from afterword.objectives.presets import preset

_VALUE, _GRADIENT = 0, 1
# A loss is given its advantages, and only they set dapo_ul apart from dapo.
_DISTINCT_LOSSES = [name for name in PRESET_NAMES if name != "dapo_ul"]


@dataclass(frozen=True)
class Verdict:
    """Which presets a loss equals, or else the nearest and how it differs."""

    message: str
    equals: tuple[str, ...] = ()  # presets, in value and gradient
    nearest: str | None = None
    differences: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # yours, the preset's

    def __str__(self) -> str:
        return self.message


def identify(function: Callable[..., Tensor], algorithm: str | None = None) -> Verdict:
    """Compare a loss with every preset, or with `algorithm` alone, on seeded batches.

    `function` takes, by keyword, any of the arguments of `loss_function`'s result.
    """
    names = _DISTINCT_LOSSES if algorithm is None else [algorithm]
    return _Comparison(function).verdict({name: preset(name).objective for name in names})


def assert_conforms(
    function: Callable[..., Tensor],
    preset_name: str,
    /,
    *,
    tolerance: float = 1e-6,
    **overrides: Any,
) -> None:
    """Raise an AssertionError that says how, unless the loss equals the preset with `overrides`."""
    objective = preset(preset_name).objective.override(**overrides)
    verdict = _Comparison(function, tolerance).verdict({preset_name: objective})
    if not verdict.equals:
        raise AssertionError(verdict.message)


class _Comparison:
    """A user's loss on the seeded batches, with the objectives that have its gradient."""

    def __init__(self, function: Callable[..., Tensor], tolerance: float = 1e-6) -> None:
        self.loss, self.tolerance = UserLoss(function), tolerance
        self.batches = ragged_batches()
        self.results = [self.loss(batch) for batch in self.batches]
        self.fits = [fit for fit in candidates(self.loss) if self._agrees(fit, _GRADIENT)]

    def verdict(self, presets: dict[str, Objective]) -> Verdict:
        name = self.loss.name
        # A preset that leaves norm_len open allows any constant.
        norm_len = next((fit.norm_len for fit in self.fits if fit.norm_len), 1)
        presets = {key: replace(x, norm_len=x.norm_len or norm_len) for key, x in presets.items()}
        by_value, by_gradient = (
            [key for key, objective in presets.items() if self._agrees(objective, part)]
            for part in (_VALUE, _GRADIENT)
        )
        if equal := tuple(key for key in by_value if key in by_gradient):
            shown = [
                f"{key} (norm_len {presets[key].norm_len})"
                if "norm_len" in presets[key].choices()
                else key
                for key in equal
            ]
            return Verdict(f"{name} equals {' and '.join(shown)}, in value and gradient.", equal)
        if self.fits:
            return self._nearest(presets)
        if by_value:
            return Verdict(
                f"{name} has the value of {by_value[0]}, but not its gradient: look for a missing "
                "or misplaced stop-gradient (detach).",
                nearest=by_value[0],
            )
        return Verdict(
            f"{name} does not equal {'any preset' if len(presets) > 1 else next(iter(presets))}, "
            "and no choice of ratio, surrogate, clip, aggregation or KL term explains it. "
            "Check its sign, its mask, its divisor and its stop-gradients."
        )

    def _nearest(self, presets: dict[str, Objective]) -> Verdict:
        """Describe how the loss differs from the nearest preset, or from each of those that tie."""
        exact = [fit for fit in self.fits if self._agrees(fit, _VALUE)]
        options = {
            key: min((_differences(fit, objective) for fit in exact or self.fits), key=_distance)
            for key, objective in presets.items()
        }
        least = min(map(_distance, options.values()))
        nearest = [key for key, differences in options.items() if _distance(differences) == least]
        lines: list[str] = []
        for key in nearest:
            if options[key]:
                lines.append(f"{'and' if lines else self.loss.name + ' differs'} from {key} in:")
            lines += [f"  {c}: {x}, where {key} has {its}" for c, (x, its) in options[key].items()]
        if not exact:
            gradient = "that gradient" if lines else f"the gradient of {nearest[0]}"
            lines.append(f"{self.loss.name} has {gradient}, but another value.")
        return Verdict("\n".join(lines), (), nearest[0], options[nearest[0]])

    def _agrees(self, objective: Objective, part: int) -> bool:
        loss = scalar_loss(objective)
        return all(
            is_close(result[part], result_of(loss, self.loss.fitted(batch))[part], self.tolerance)
            for batch, result in zip(self.batches, self.results, strict=True)
        )


def _loss_choices(objective: Objective) -> dict[str, Any]:
    if objective.kl_placement == "reward":
        objective = replace(objective, kl_coef=0.0)
    outside = OUTSIDE_THE_LOSS | {"kl_placement"}
    return {name: value for name, value in objective.choices().items() if name not in outside}


def _differences(yours: Objective, presets: Objective) -> dict[str, tuple[Any, Any]]:
    """Return the choices in which two objectives differ.

    A choice that only one of them has in effect follows from another, and is left out.
    """
    mine, theirs = _loss_choices(yours), _loss_choices(presets)
    return {key: (x, theirs[key]) for key, x in mine.items() if key in theirs and theirs[key] != x}


def _distance(differences: Iterable[str]) -> int:
    """Count the differences. The two clip bounds are one choice."""
    return len({"clip" if name.startswith("clip_") else name for name in differences})
