"""KLPO's loss. q is the distribution that sampled a token, p the policy now, and a the token.

Tensors hold N actions, row after row. Logits are already divided by the temperature.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from afterword._support.choices import Route
from afterword.objectives._tensors import check_choice
from afterword.objectives.centring import mean_score, tail_mass
from afterword.objectives.support import FLOOR, Support


class Terms(NamedTuple):
    """The per-action terms of KLPO's loss.

    They are [N, sets], with one independent estimate in each set; a single set must be exact.
    """

    scores: Tensor  # the centred score s = log p(a) - E_q log p, with gradient
    gaps: Tensor  # l + k, with l = log p(a) - log q(a) and k = KL(q || p)
    logprobs: Tensor | None  # [N] log p(a)


def full_terms(logits: Tensor, actions: Tensor, log_q_a: Tensor, log_q: Tensor) -> Terms:
    """Compute the terms exactly, from the sampler's log-probs over the whole vocabulary."""
    log_p, q = logits.log_softmax(-1).clamp(min=FLOOR), log_q.exp()
    log_p_a = _at(log_p, actions)
    scores = log_p_a - (q * log_p).sum(-1)
    gaps = scores.detach() - log_q_a + (q * log_q.clamp(min=FLOOR)).sum(-1)
    return Terms(scores[:, None], gaps[:, None], log_p_a)


def moment_terms(
    centred_logit: Tensor, log_q_a: Tensor, entropy: Tensor, log_p_a: Tensor | None = None
) -> Terms:
    """Compute the terms exactly, from the mean of a frozen head's rows under q.

    `centred_logit` is ((W[a] - mu) . h + b[a] - mu_b) / T, in which p's normaliser cancels.
    """
    gaps = centred_logit.detach() - log_q_a - entropy
    return Terms(centred_logit[:, None], gaps[:, None], log_p_a)


def sampled_terms(logits: Tensor, actions: Tensor, log_q_a: Tensor, support: Support) -> Terms:
    """Estimate the terms from drawn ids, for `mc` and `stratified_safe`.

    The estimate of k may be negative; clamping it would bias it.
    """
    log_p_a, log_p = _gathered(logits, actions, support)
    scores = log_p_a[:, None] - (support.weights * log_p).sum(-1)
    gaps = scores.detach() - log_q_a[:, None] + (support.weights * support.logprobs).sum(-1)
    return Terms(scores, gaps, log_p_a)


def topk_terms(logits: Tensor, actions: Tensor, log_q_a: Tensor, support: Support) -> Terms:
    """Approximate the terms, taking q to be proportional to p beyond its K likeliest ids."""
    log_p_a, log_p = _gathered(logits, actions, support)
    q = support.weights
    q_tail, p_tail = tail_mass(q), tail_mass(log_p.detach().exp())
    scores = log_p_a[:, None] - mean_score(log_p, q)
    kl = (q * (support.logprobs - log_p)).sum(-1) + q_tail * (q_tail / p_tail).log()
    return Terms(scores, ((log_p_a - log_q_a)[:, None] + kl).detach(), log_p_a)


def binary_terms(logits: Tensor, actions: Tensor, log_q_a: Tensor) -> Terms:
    """Approximate the terms with two outcomes: the action, and all the rest."""
    log_p = logits.log_softmax(-1)
    log_p_a = _at(log_p, actions)
    # From the other logits, as p(a) rounds to 1 long before 1 - p(a) is 0.
    log_p_rest = log_p.detach().scatter(1, actions[:, None], FLOOR).logsumexp(-1)
    q_rest = (-log_q_a.expm1()).clamp(min=0)
    rest_gap = q_rest.log().clamp(min=FLOOR) - log_p_rest
    log_ratio = log_p_a.detach() - log_q_a
    kl = -log_q_a.exp() * log_ratio + q_rest * rest_gap
    return Terms((rest_gap.exp() * log_p_a)[:, None], (log_ratio + kl)[:, None], log_p_a)


def row_losses(
    terms: Terms,
    log_q_a: Tensor,
    rewards: Tensor,
    rows: Tensor,
    route: Route,
    beta: float | Tensor,
) -> Tensor:
    """Return [B] losses, summed over each row's tokens, for the caller to average.

    `rows` gives each action's row. `beta` is one number, or one for each row.

    Only the gradient has meaning.
    """
    check_choice("route", route, Route)
    betas = torch.as_tensor(beta, dtype=log_q_a.dtype, device=log_q_a.device).expand(len(rewards))

    def by_row(values: Tensor) -> Tensor:
        return values.new_zeros(len(rewards), *values.shape[1:]).index_add(0, rows, values)

    if route == "token":
        assert terms.logprobs is not None
        factors = rewards[rows] - betas[rows] * (terms.logprobs.detach() - log_q_a)
        return -by_row(factors * terms.scores.mean(1))
    factors = rewards[:, None] - betas[:, None] * by_row(terms.gaps)
    if (sets := factors.shape[1]) > 1:  # each set's score is weighted by the others' factors
        factors = (factors.sum(1, keepdim=True) - factors) / (sets - 1)
    return -(factors * by_row(terms.scores)).mean(1)


def leave_one_out_baselines(rewards: Tensor, group_ids: Tensor) -> Tensor:
    """Average the other rewards in a row's group or, where it has none, in the batch."""
    _, index, counts = group_ids.unique(return_inverse=True, return_counts=True)
    in_group = torch.zeros_like(rewards).index_add(0, index, rewards)[index] - rewards
    in_batch = (rewards.sum() - rewards) / max(len(rewards) - 1, 1)
    return torch.where(counts[index] > 1, in_group / (counts[index] - 1), in_batch)


def _at(values: Tensor, actions: Tensor) -> Tensor:
    return values.gather(1, actions[:, None])[:, 0]


def _gathered(logits: Tensor, actions: Tensor, support: Support) -> tuple[Tensor, Tensor]:
    ids = torch.cat([actions[:, None], support.ids.flatten(1)], dim=1)
    log_p = logits.log_softmax(-1).gather(1, ids).clamp(min=FLOOR)
    return log_p[:, 0], log_p[:, 1:].reshape(support.ids.shape)
