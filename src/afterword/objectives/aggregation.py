"""From per-token terms to one number. An aggregation is a weight per token.

Compute the weights once for a whole optimiser step; micro-batches then only add up.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from afterword._support.choices import Aggregation
from afterword.errors import UsageError
from afterword.objectives._tensors import check_choice, check_tokens, masked


def token_weights(
    response_mask: Tensor,
    aggregation: Aggregation,
    *,
    norm_len: int | None = None,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """Return each token's weight in the loss.

    With N tokens, B rows and L tokens in this row: 1/N, 1/(B L), 1/B or 1/(B norm_len).
    """
    check_choice("aggregation", aggregation, Aggregation)
    check_tokens(response_mask)
    ones, rows = response_mask.to(dtype), len(response_mask)
    match aggregation:
        case "token_mean":
            return ones / response_mask.sum()
        case "row_mean":
            return ones / (rows * response_mask.sum(1, keepdim=True))
        case "row_sum":
            return ones / rows
    if norm_len is None or norm_len < 1:
        raise UsageError("fixed_length aggregation needs norm_len: pass the token limit.")
    return ones / (rows * norm_len)


def naive_microbatch_weights(
    response_mask: Tensor,
    aggregation: Aggregation,
    sizes: Sequence[int],
    *,
    norm_len: int | None = None,
) -> Tensor:
    """Return the weights that aggregating each micro-batch alone, then averaging, would give."""
    if sum(sizes) != len(response_mask) or min(sizes) < 1:
        raise UsageError(f"sizes must be positive and sum to {len(response_mask)}; found {sizes}.")
    parts = response_mask.split(list(sizes))
    weights = [token_weights(part, aggregation, norm_len=norm_len) for part in parts]
    return torch.cat(weights) / len(sizes)


def aggregate(
    terms: Tensor, response_mask: Tensor, aggregation: Aggregation, *, norm_len: int | None = None
) -> Tensor:
    """Reduce [B, T] terms to a scalar, weighted by `token_weights`."""
    check_tokens(response_mask, False, terms=terms)
    weights = token_weights(response_mask, aggregation, norm_len=norm_len, dtype=terms.dtype)
    return (masked(terms, response_mask) * weights).sum()
