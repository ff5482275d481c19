"""Draw tokens from rows of logits, by inverse CDF."""

from typing import NamedTuple

import torch
from torch import Tensor

from afterword.model.backends.choose import backend_for
from afterword.model.backends.reference.backend import Backend

_BLOCK = 256


class Draw(NamedTuple):
    """Each draw's token, its log-prob, and the entropy that it was drawn with."""

    tokens: Tensor
    logprobs: Tensor
    entropies: Tensor


def draw(
    logits: Tensor, uniforms: Tensor, rows: Tensor | None = None, backend: Backend | None = None
) -> Draw:
    """Draw from logits of [rows, vocabulary], by `uniforms` of [draws, 2], each in (0, 1].

    `rows` names each draw's row of logits. By default there is one draw from each.

    One number picks a block of the vocabulary and the other a token in it. Both running sums are
    short, so they are cheap in float64, and rounding does not starve the far tail.
    """
    vocabulary = logits.shape[1]
    backend = backend or backend_for(logits.device)
    top, block_sums, moment = backend.softmax_sums(logits, _BLOCK)
    if rows is None:
        rows = torch.arange(len(logits), device=logits.device)
    else:
        top, block_sums, moment = top[rows], block_sums[rows], moment[rows]
    first = _invert(block_sums, uniforms[:, :1]) * _BLOCK
    ids = first + torch.arange(_BLOCK, device=logits.device)
    shifted = logits[rows[:, None], ids.clamp(max=vocabulary - 1)] - top[:, None]
    within = _invert(shifted.exp() * (ids < vocabulary), uniforms[:, 1:])
    tokens = (first + within).clamp_(max=vocabulary - 1)  # only NaN logits go past it
    total = block_sums.sum(-1)
    logprobs = shifted.gather(1, within)[:, 0] - total.log()
    return Draw(tokens[:, 0], logprobs, total.log() - moment / total)


def _invert(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Find the first index whose running sum reaches u x total. As u > 0, its weight is above 0."""
    sums = weights.cumsum(-1, dtype=uniforms.dtype)
    return torch.searchsorted(sums, uniforms * sums[:, -1:]).clamp_(max=sums.shape[1] - 1)


def truncated(logits: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    """Keep the `top_k` likeliest tokens, and of those the fewest whose mass reaches `top_p`."""
    if top_k is None and top_p in (None, 1):
        return logits
    best, tokens = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
    if top_p is not None:
        probabilities = best.softmax(-1)
        # The likeliest always stays, even for a top_p that rounds to 0.
        best[:, 1:].masked_fill_(probabilities.cumsum(-1)[:, :-1] >= top_p, -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter_(1, tokens, best)
