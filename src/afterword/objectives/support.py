"""A few weighted ids that represent the sampler's whole distribution q at each position."""

from typing import NamedTuple

import torch
from torch import Tensor

from afterword.errors import UsageError

FLOOR = -1e4  # stands for the log of 0, whose product with a weight of 0 would be NaN


class Support(NamedTuple):
    """Weighted ids, each tensor [N, sets, size].

    Every set alone estimates an expectation under q.
    """

    ids: Tensor
    weights: Tensor
    logprobs: Tensor  # log q


def uniforms_needed(correction: str, budget: int, route: str) -> int:
    """Count the uniform random numbers that each token needs.

    The sequence route multiplies two estimates, which must not share their draws.
    """
    sets = 2 if route == "sequence" else 1
    return {"mc": budget, "stratified_safe": sets * budget}.get(correction, 0)


def draw_support(
    log_q: Tensor, correction: str, budget: int, uniforms: Tensor, head_size: int | None = None
) -> Support:
    """Choose the ids and weights that represent q under this correction.

    `log_q` is [N, V]. `uniforms` is [N, `uniforms_needed`], each in (0, 1].
    """
    q = log_q.exp()
    if correction == "mc":
        ids = _invert(q, uniforms)[:, :, None]
        weights = torch.ones_like(ids, dtype=q.dtype)
    elif correction == "stratified_safe":
        ids, weights = _stratified(q, uniforms.unflatten(1, (-1, budget)), head_size)
    else:
        weights, ids = (part[:, None] for part in q.topk(min(budget, q.shape[1])))
    logprobs = log_q.gather(1, ids.flatten(1)).view(ids.shape).clamp(min=FLOOR)
    return Support(ids, weights, logprobs)


def _stratified(q: Tensor, uniforms: Tensor, head_size: int | None) -> tuple[Tensor, Tensor]:
    """Take the K likeliest ids exactly, and one draw from each of M - K equal parts of the rest."""
    rows, sets, budget = uniforms.shape
    ranks = torch.arange(budget, device=q.device)
    top, top_ids = (
        part[:, ranks.clamp(max=q.shape[1] - 1)] for part in q.topk(min(budget, q.shape[1]))
    )
    top = top * (ranks < q.shape[1])  # a budget above the vocabulary repeats an id, with no weight
    if head_size is None:
        # K = 0 gives 1 / M, so the best K never has more variance than M independent draws.
        tails = (1 - (top.cumsum(1) - top)).clamp(min=0)
        size = (tails / (budget - ranks)).argmin(1, keepdim=True)
    elif 0 <= head_size < budget:
        size = torch.full((rows, 1), head_size, device=q.device)
    else:
        raise UsageError(f"head_size must be below the budget, {budget}; found {head_size}.")
    in_head = ranks < size
    tail = q.scatter_add(1, top_ids, -top * in_head)
    strata = (budget - size)[:, None]
    places = ((ranks - size)[:, None] + uniforms) / strata
    drawn = _invert(tail, places.flatten(1)).view(rows, sets, budget)
    ids = torch.where(in_head[:, None], top_ids[:, None], drawn)
    weights = torch.where(in_head[:, None], top[:, None], tail.sum(1)[:, None, None] / strata)
    return ids, weights.expand(ids.shape)


def _invert(weights: Tensor, places: Tensor) -> Tensor:
    """Draw ids by inverting the cumulative sum of `weights` at `places`."""
    sums = weights.cumsum(1, dtype=places.dtype)
    return torch.searchsorted(sums, places * sums[:, -1:]).clamp(max=weights.shape[1] - 1)
