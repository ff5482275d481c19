"""KLPO's estimators, by enumeration on a small tree of sequences with a stale sampler."""

import itertools
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from afterword.methods.klpo.recorder import Estimator
from afterword.objectives import klpo
from afterword.objectives.support import Support, draw_support

# Token 0 ends a sequence, and so does a second token. States: the root, after 1, after 2.
# In tenths, so that a grid of uniforms hits every id with exactly its probability.
Q = torch.tensor([[6, 3, 1], [4, 3, 3], [1, 1, 8]], dtype=torch.float64) / 10
LOGITS = torch.tensor([[0.2, 1.0, -0.5], [0.0, -1.0, 0.7], [1.5, 0.3, 0.1]], dtype=torch.float64)
SEQUENCES = [(0,), *itertools.product((1, 2), range(3))]
REWARDS = dict(zip(SEQUENCES, [0.3, 1.0, -0.5, 0.0, 2.0, 0.4, -1.0], strict=True))
GRID = (torch.arange(2520, dtype=torch.float64) + 0.5) / 2520


def supports(state, estimator):
    """Every support that can be drawn at a state, with its probability. Slots are independent."""
    if not estimator.draws:
        return [(Q[state, None].log(), 1.0)]
    drawn = estimator.support(
        Q[state].log().expand(len(GRID), -1), GRID[:, None].expand(-1, estimator.draws)
    )
    slots = [Counter(column.tolist()).items() for column in drawn.ids.flatten(1).t()]
    outcomes = []
    for choice in itertools.product(*slots):
        ids = torch.tensor([token for token, _ in choice]).view(drawn.ids[:1].shape)
        chance = torch.tensor([count / len(GRID) for _, count in choice], dtype=Q.dtype).prod()
        outcomes.append((Support(ids, drawn.weights[:1], Q[state].log()[ids]), float(chance)))
    return outcomes


def gradients(sequence, estimator, baseline=0.0):
    """The gradient for every way of drawing the supports, and the probability of each."""
    states, actions = [0, *sequence[:-1]], torch.tensor(sequence)
    results, chances = [], []
    for choice in itertools.product(*(supports(state, estimator) for state in states)):
        parts = [part for part, _ in choice]
        q = (
            Support(*map(torch.cat, zip(*parts, strict=True)))
            if estimator.draws
            else torch.cat(parts)
        )
        logits, log_q_a = LOGITS.clone().requires_grad_(), Q[states, actions].log()
        terms = estimator.terms(logits[states], actions, log_q_a, q, torch.empty(0))
        reward = Q.new_tensor([REWARDS[sequence] - baseline])
        loss = klpo.row_losses(
            terms, log_q_a, reward, torch.zeros_like(actions), estimator.route, 0.4
        )
        results.append(torch.autograd.grad(loss, logits)[0].flatten())
        chances.append(Q.new_tensor([chance for _, chance in choice]).prod())
    return torch.stack(results), torch.stack(chances)


def expected_gradient(estimator, baseline=0.0):
    total = 0
    for sequence in SEQUENCES:
        results, chances = gradients(sequence, estimator, baseline)
        total += Q[[0, *sequence[:-1]], sequence].prod() * (chances @ results)
    return total


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-10, rtol=0)


def test_the_worked_example():
    log_q = torch.tensor([[0.5, 0.3, 0.2]]).log()
    logits, action = torch.tensor([[1.0, 0.0, -1.0]], requires_grad=True), torch.tensor([1])
    terms = klpo.full_terms(logits, action, log_q[:, 1], log_q)
    loss = klpo.row_losses(terms, log_q[:, 1], torch.ones(1), torch.tensor([0]), "token", 0.1)
    assert loss.item() == pytest.approx(0.306109, abs=1e-6)
    assert torch.autograd.grad(loss, logits)[0][0].tolist() == pytest.approx(
        [0.5102, -0.7143, 0.2041], abs=1e-4
    )


def test_the_routes_agree_in_expectation_only():
    token, sequence = Estimator("full", "token"), Estimator("full", "sequence")
    assert expected_gradient(token).norm() > 0.1
    assert_same(expected_gradient(token), expected_gradient(sequence))
    assert (gradients((1, 2), token)[0] - gradients((1, 2), sequence)[0]).norm() > 0.01


def test_the_sequence_route_has_the_gradient_of_the_squared_residual():
    logits, states, actions = LOGITS.clone().requires_grad_(), [0, 2], [2, 1]
    log_ratio = logits.log_softmax(-1)[states] - Q[states].log()
    residual = REWARDS[2, 1] - 0.4 * (
        log_ratio[[0, 1], actions].sum() - (Q[states] * log_ratio).sum()
    )
    expected = torch.autograd.grad(residual**2 / 0.8, logits)[0].flatten()
    assert_same(gradients((2, 1), Estimator("full", "sequence"))[0][0], expected)


@pytest.mark.parametrize("route", ["token", "sequence"])
@pytest.mark.parametrize(
    ("correction", "head_size"), [("mc", None), ("stratified_safe", None), ("stratified_safe", 1)]
)
def test_sampled_corrections_are_unbiased_for_every_rollout(route, correction, head_size):
    for sequence in SEQUENCES:
        results, chances = gradients(sequence, Estimator(correction, route, 2, head_size))
        assert len(results) > 1 and chances.sum().item() == pytest.approx(1)
        assert_same(chances @ results, gradients(sequence, Estimator("full", route))[0][0])


@pytest.mark.parametrize("budget", [1, 2, 3])
def test_stratified_never_has_more_variance_than_mc(budget):
    def variance(sequence, correction):
        results, chances = gradients(sequence, Estimator(correction, "token", budget))
        return chances @ (results - chances @ results).square()

    for sequence in SEQUENCES[::2]:
        assert (variance(sequence, "stratified_safe") <= variance(sequence, "mc") + 1e-12).all()


@pytest.mark.parametrize("route", ["token", "sequence"])
@pytest.mark.parametrize("correction", ["full", "mc"])
def test_a_baseline_leaves_the_expected_gradient_unchanged(route, correction):
    estimator = Estimator(correction, route, 2)
    assert_same(expected_gradient(estimator, baseline=0.7), expected_gradient(estimator))


def test_leave_one_out_uses_the_group_or_else_the_batch():
    rewards, groups = torch.tensor([1.0, 3.0, 8.0]), torch.tensor([5, 5, 9])
    assert klpo.leave_one_out_baselines(rewards, groups).tolist() == [3, 1, 2]


@pytest.mark.parametrize(("correction", "budget"), [("topk", 1), ("binary", 1)])
def test_coarse_corrections_are_exact_where_the_rest_is_in_proportion(correction, budget):
    log_q, action = Q[:1].log(), torch.tensor([0])
    results = []
    for name in (correction, "full"):
        logits = (log_q + torch.tensor([0.9, 0, 0])).requires_grad_()
        terms = Estimator(name, budget=budget).terms(
            logits, action, log_q[:, 0], log_q, torch.empty(1, 0)
        )
        results.append((terms.gaps, torch.autograd.grad(terms.scores, logits)[0]))
    assert_same(*results)


def test_binary_survives_a_probability_that_rounds_to_one():
    logits = torch.tensor([[30.0, 0.0]], requires_grad=True)
    terms = klpo.binary_terms(logits, torch.tensor([0]), torch.tensor([0.5]).log())
    assert (
        terms.gaps.isfinite().all()
        and torch.autograd.grad(terms.scores, logits)[0].isfinite().all()
    )


@given(
    seed=st.integers(0, 999), sharpness=st.sampled_from([0.1, 3, 300]), budget=st.integers(1, 12)
)
def test_stratified_weights_are_a_distribution(seed, sharpness, budget):
    generator = torch.Generator().manual_seed(seed)
    log_q = (sharpness * torch.randn(4, 9, generator=generator)).log_softmax(-1)
    uniforms = 1 - torch.rand(4, 2 * budget, generator=generator, dtype=torch.float64)
    support = draw_support(log_q, "stratified_safe", budget, uniforms)
    torch.testing.assert_close(support.weights.sum(-1), torch.ones(4, 2))
    assert (support.weights >= 0).all() and (support.logprobs[support.weights > 0].exp() > 0).all()
