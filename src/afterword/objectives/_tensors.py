"""Argument checks and the two numerical safeguards that every objective shares."""

import math
from typing import Any, get_args

import torch
from torch import Tensor

from afterword.errors import UsageError, suggestion


def check_choice(name: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise UsageError(f"Unknown {name} {value!r}. {suggestion(str(value), get_args(choices))}")


def check_tokens(mask: Tensor, values: bool = True, /, **tensors: Tensor | None) -> None:
    """Check [B, T] tensors against their mask. Only `values` makes the host wait for the device."""
    if mask.ndim != 2 or mask.dtype != torch.bool or not len(mask):
        raise UsageError(
            f"response_mask must be a boolean [B, T] tensor with B > 0; "
            f"found {mask.dtype} of shape {list(mask.shape)}."
        )
    if values and not mask.any(1).all():
        raise UsageError(f"Row {_first(~mask.any(1))} of response_mask has no action token.")
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.shape != mask.shape:
            raise UsageError(
                f"{name} must have response_mask's shape {list(mask.shape)}; "
                f"found {list(tensor.shape)}."
            )
        if values and (bad := mask & ~tensor.isfinite()).any():
            raise UsageError(f"{name} is not finite at an action of row {_first(bad.any(1))}.")


def check_rows(name: str, values: Tensor, rows: int | None = None) -> None:
    """Check that `values` is finite and of shape [B]."""
    if values.ndim != 1 or not len(values) or rows not in (None, len(values)):
        raise UsageError(f"{name} must have shape [{rows or 'B'}]; found {list(values.shape)}.")
    if not values.isfinite().all():
        raise UsageError(f"{name} is not finite at row {_first(~values.isfinite())}.")


def per_token(advantages: Tensor, mask: Tensor) -> Tensor:
    """View [B] advantages as [B, T]. Any other shape is left for `check_tokens` to judge."""
    if advantages.shape == mask.shape[:1] and mask.ndim == 2:
        return advantages[:, None].expand(mask.shape)
    return advantages


def masked(values: Tensor, mask: Tensor) -> Tensor:
    """Zero the padding by selection: a product with the mask would let NaN through."""
    return torch.where(mask, values, 0.0)


def bounded(exponent: Tensor) -> Tensor:
    """Cap an exponent (22 in float32) so that its exp, squared in a gradient norm, is finite.

    The gradient passes through the cap, so a token that far off is still pulled back.
    """
    limit = max(math.log(torch.finfo(exponent.dtype).max) / 4, 10.0)
    return exponent.detach().clamp(max=limit) + (exponent - exponent.detach())


def _first(flags: Tensor) -> int:
    return int(flags.nonzero()[0])
