"""Draw one token for each row of logits, by inverse CDF."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 256
_FAR_BELOW = -1e4  # stands for -inf, whose product with a probability of 0 would be NaN


class Draw(NamedTuple):
    tokens: Tensor
    logprobs: Tensor
    entropies: Tensor


def draw(logits: Tensor, uniforms: Tensor) -> Draw:
    """`logits` is [rows, vocabulary]; `uniforms` is [rows, 2], each in (0, 1].

    One number picks a block of the vocabulary and the other a token in it. Both running sums are
    short, so they are cheap in float64, and rounding does not starve the far tail.
    """
    rows, vocabulary = logits.shape
    shifted = (logits - logits.amax(-1, keepdim=True)).clamp_(min=_FAR_BELOW)
    weights = shifted.exp()
    padding = -vocabulary % _BLOCK
    blocks = (F.pad(weights, (0, padding)) if padding else weights).reshape(rows, -1, _BLOCK)
    block_sums = blocks.sum(-1)
    block = _invert(block_sums, uniforms[:, :1])
    within = _invert(blocks[torch.arange(rows, device=logits.device), block], uniforms[:, 1:])
    tokens = (block * _BLOCK + within).clamp_(max=vocabulary - 1)  # only NaN logits go past it
    total = block_sums.sum(-1)
    logprobs = shifted.gather(1, tokens[:, None])[:, 0] - total.log()
    return Draw(tokens, logprobs, total.log() - weights.mul_(shifted).sum(-1) / total)


def _invert(weights: Tensor, uniforms: Tensor) -> Tensor:
    """The first index whose running sum reaches u x total. As u > 0, its weight is above 0."""
    sums = weights.cumsum(-1, dtype=uniforms.dtype)
    return torch.searchsorted(sums, uniforms * sums[:, -1:])[:, 0].clamp_(max=sums.shape[1] - 1)


def truncated(logits: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    """Keep the `top_k` likeliest tokens, and of those the fewest whose mass reaches `top_p`."""
    if top_k is None and top_p is None:
        return logits
    best, tokens = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
    if top_p is not None:
        probabilities = best.softmax(-1)
        best = best.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter_(1, tokens, best)
