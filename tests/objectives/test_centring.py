"""Score centring against its formula, written out a token at a time, and against exact sums."""

import math

import pytest
import torch

from afterword.objectives.centring import centred_scores
from afterword.objectives.klpo import full_terms

VOCABULARY = 40


def distributions(seed, drift, tokens=48):
    """The trainer's logits, the sampler's log-probs, its actions, and advantages."""
    generator = torch.Generator().manual_seed(seed)
    old, change = torch.randn(2, tokens, VOCABULARY, generator=generator, dtype=torch.float64)
    log_q = (2 * old).log_softmax(-1)
    actions = torch.multinomial(log_q.exp(), 1, generator=generator)
    advantages = torch.randn(tokens, generator=generator, dtype=torch.float64)
    return (log_q + drift * change).requires_grad_(), log_q, actions, advantages


def ours(logits, log_q, actions, size):
    log_p, (head, ids) = logits.log_softmax(-1), log_q.topk(size)
    at_actions = (x.gather(1, actions)[:, 0] for x in (log_p, log_q))
    return centred_scores(*at_actions, log_p.gather(1, ids), head)


def f(ratio):
    return ratio if 0.5 <= ratio <= 5 else 0.0


def formula(logits, log_q, action):
    """Returns the centred score, and its alpha."""
    log_p = logits.log_softmax(-1)
    p, q = log_p.detach().exp().tolist(), log_q.exp().tolist()
    head = sorted(range(VOCABULARY), key=lambda v: -q[v])[:8]
    rho = (1 - sum(q[v] for v in head)) / (1 - sum(p[v] for v in head))
    alpha = rho * f(1 / rho)
    centre = sum((q[v] * f(p[v] / q[v]) - alpha * p[v]) * log_p[v] for v in head)
    return f(p[action] / q[action]) * log_p[action] - centre, alpha


def gradient(values, logits):
    return torch.autograd.grad(values.sum(), logits)[0]


@pytest.mark.parametrize("drift", [0, 0.3, 1, 2.5])
@pytest.mark.parametrize("seed", range(3))
def test_value_and_gradient_match_the_formula_with_a_head_of_8(seed, drift):
    logits, log_q, actions, advantages = distributions(seed, drift)
    scores, alphas = zip(*map(formula, logits, log_q, actions[:, 0].tolist()), strict=True)
    assert drift < 2 or {round(alpha, 9) for alpha in alphas} == {0, 1}  # both cases are met
    losses, expected = (
        -advantages * ours(logits, log_q, actions, 8),
        -advantages * torch.stack(scores),
    )
    torch.testing.assert_close(losses, expected, atol=1e-12, rtol=1e-12)
    gradients = gradient(losses, logits), gradient(expected, logits)
    torch.testing.assert_close(*gradients, atol=1e-12, rtol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_the_gradient_nears_the_exact_one_as_the_head_grows(seed):
    logits, log_q, actions, _ = distributions(seed, drift=1)
    log_p = logits.log_softmax(-1)
    weights = (log_p.detach() - log_q).exp().apply_(f)
    weighted = weights * log_p
    exact = gradient(weighted.gather(1, actions)[:, 0] - (log_q.exp() * weighted).sum(-1), logits)
    errors = [
        float((gradient(ours(logits, log_q, actions, size), logits) - exact).norm() / exact.norm())
        for size in (1, 8, 24, 39, 40)
    ]
    assert errors[:4] == sorted(errors[:4], reverse=True) and errors[0] > 0.01
    assert errors[-1] < 1e-12


def test_with_the_whole_vocabulary_a_constant_advantage_moves_nothing():
    """Uncentred, it would pull the policy towards the sampler."""
    logits, log_q, *_ = distributions(0, drift=1, tokens=1)
    actions, q = torch.arange(VOCABULARY)[:, None], log_q[0].exp()
    copies = logits.expand(VOCABULARY, -1), log_q.expand(VOCABULARY, -1)
    assert gradient(q * ours(*copies, actions, VOCABULARY), logits).norm() < 1e-12
    assert gradient(q * logits.log_softmax(-1), logits).norm() > 0.05


def test_with_the_samplers_weights_it_is_klpos_exact_score():
    logits, log_q, actions, _ = distributions(0, drift=0)
    exact = full_terms(logits, actions[:, 0], log_q.gather(1, actions)[:, 0], log_q).scores
    gradients = gradient(ours(logits, log_q, actions, 8), logits), gradient(exact, logits)
    torch.testing.assert_close(*gradients, atol=1e-12, rtol=0)


@pytest.mark.parametrize("impossible", [-math.inf, -9999.0])
def test_a_certain_sampler_and_a_vanished_action_give_finite_gradients(impossible):
    log_q = torch.full((2, 10), impossible).index_fill_(1, torch.tensor([0]), 0)
    logits = torch.tensor([[300.0] + [0] * 9, [-300.0] + [0] * 9], requires_grad=True)
    scores = ours(logits, log_q, torch.zeros(2, 1, dtype=torch.long), 8)
    assert scores.isfinite().all() and gradient(scores, logits).isfinite().all()
