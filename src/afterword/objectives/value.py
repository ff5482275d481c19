"""The critic's loss, and how much of the return it explains."""

import torch
from torch import Tensor

from afterword.objectives._tensors import check_tokens, masked


def value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    response_mask: Tensor,
    *,
    clip: float | None = None,
    check: bool = True,
) -> Tensor:
    """Compute half the squared error per token; with `clip`, the worse of clipped and unclipped."""
    check_tokens(response_mask, check, values=values, old_values=old_values, returns=returns)
    values, returns = masked(values, response_mask), masked(returns.detach(), response_mask)
    error = (values - returns).square()
    if clip is not None:
        old_values = masked(old_values.detach(), response_mask)
        clipped = values.clamp(old_values - clip, old_values + clip)
        error = torch.maximum(error, (clipped - returns).square())
    return error / 2


def explained_variance(values: Tensor, returns: Tensor, response_mask: Tensor) -> float | None:
    """Return 1 - Var(returns - values) / Var(returns), or None where the returns do not vary."""
    check_tokens(response_mask, values=values, returns=returns)
    values, returns = values[response_mask], returns[response_mask]
    if returns.max() == returns.min():
        return None
    return float(1 - (returns - values).var() / returns.var())
