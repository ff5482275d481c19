"""Implicit language Q-learning (arXiv 2206.11871), as terms per action. The caller averages."""

from typing import NamedTuple

import torch
from torch import Tensor

from afterword.errors import UsageError

_LARGEST_WEIGHT = 100.0
_SMALLEST_SPREAD = 1e-8


class ILQLTerms(NamedTuple):
    """ILQL's four loss terms, each with one number per action."""

    q: Tensor
    value: Tensor
    conservative: Tensor
    cloning: Tensor


def standardised_returns(scores: Tensor) -> Tensor:
    """Return (score - mean) / Bessel std; 0 for one score or equal ones, which teach nothing."""
    if len(scores) < 2 or scores.std() < _SMALLEST_SPREAD:
        return torch.zeros_like(scores)
    return (scores - scores.mean()) / scores.std()


def ilql_terms(
    *,
    q: Tensor,
    target_q: Tensor,
    values: Tensor,
    rewards: Tensor,
    continues: Tensor,
    logprobs: Tensor,
    q_logprobs: Tensor | None = None,
    gamma: float = 0.99,
    tau: float = 0.7,
    awac_beta: float = 0.0,
) -> ILQLTerms:
    """Compute the four terms, each [N], for N actions laid out episode after episode.

    `q` and `target_q` are [heads, N], at the action taken. `continues` is False at an episode's
    last action; elsewhere the next state's value is the next entry of `values`. `q_logprobs`
    is the action's log-prob with each Q head read as logits; without it that term is 0.
    """
    for name, tensor in {"q": q, "target_q": target_q, "q_logprobs": q_logprobs}.items():
        if tensor is not None and (tensor.ndim != 2 or tensor.shape[1:] != values.shape):
            raise UsageError(f"{name} must be [heads, {len(values)}]; found {list(tensor.shape)}.")
    next_values = torch.where(continues, values.detach().roll(-1), 0.0)
    gap = target_q.detach().amin(0) - values
    weight = (awac_beta * gap.detach()).exp().clamp(max=_LARGEST_WEIGHT)
    return ILQLTerms(
        q=(q - (rewards + gamma * next_values)).square().sum(0),
        value=torch.where(gap >= 0, tau * gap.square(), (1 - tau) * gap.square()),
        conservative=torch.zeros_like(values) if q_logprobs is None else -q_logprobs.sum(0),
        cloning=-weight * logprobs,
    )
