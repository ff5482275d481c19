"""Score centring (arXiv 2609.20807), for tokens that were drawn from q and train p.

Under q the score, the gradient of log p(a), no longer averages to 0, so any constant in the
advantage drags p towards q or away from it. Subtracting its mean removes that drift. The mean is
exact on a head H of q's likeliest ids, and takes q to be proportional to p in the tail.
"""

from collections.abc import Callable

import torch
from torch import Tensor

HEAD_SIZE = 8
TRUSTED_RATIOS = (0.5, 5.0)
_SMALLEST_TAIL = 1e-6


def trusted(ratio: Tensor) -> Tensor:
    """Compute f(r): the ratio p / q where it is within `TRUSTED_RATIOS`, and 0 elsewhere."""
    low, high = TRUSTED_RATIOS
    return torch.where((low <= ratio) & (ratio <= high), ratio, 0.0)


def tail_mass(head: Tensor) -> Tensor:
    """Return the probability that a head of [..., size] probabilities leaves over."""
    return (1 - head.sum(-1)).clamp(min=_SMALLEST_TAIL)


def mean_score(
    log_p: Tensor, q: Tensor, weight: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """Estimate E_q[weight(p / q) log p] from a head of [..., size]. Only its gradient has meaning.

    The tail needs no ids: the gradient of its sum of p log p is minus the head's.
    """
    p = log_p.detach().exp()
    scale = tail_mass(q) / tail_mass(p)
    if weight is not None:
        q, scale = q * weight(p / q), scale * weight(1 / scale)
    return ((q - scale[..., None] * p) * log_p).sum(-1)


def centred_scores(log_p_a: Tensor, log_q_a: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    """Compute f(r) log p(a), less its mean under q. The loss is -A times this.

    `log_p_a` and `log_q_a` are [N], of the actions; `log_p` and `log_q` are [N, size], of the head.
    """
    weight = trusted((log_p_a.detach() - log_q_a).exp())
    return weight * log_p_a - mean_score(log_p, log_q.exp(), trusted)
