from pathlib import Path

import pytest
import torch

import afterword
from afterword import conformance
from afterword.objectives import PRESETS


def clipped(logprobs, old_logprobs, advantages, low=0.8, high=1.28):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.min(ratio * advantages, ratio.clamp(low, high) * advantages)


def dapo(logprobs, old_logprobs, advantages, response_mask):
    return (
        clipped(logprobs, old_logprobs, advantages[:, None]) * response_mask
    ).sum() / response_mask.sum()


def wrong_aggregation(logprobs, old_logprobs, advantages, response_mask):
    terms = clipped(logprobs, old_logprobs, advantages.unsqueeze(1)) * response_mask
    return (terms.sum(1) / response_mask.sum(1)).mean()


def swapped_bounds(logprobs, old_logprobs, advantages, response_mask):
    return clipped(logprobs, old_logprobs, advantages, 0.72, 1.2)[response_mask].mean()


def missing_stop_gradient(logprobs, old_logprobs, advantages, response_mask):
    weight = (logprobs - old_logprobs).exp().clamp(max=1.2)
    return -(weight * advantages * logprobs)[response_mask].mean()


def wrong_kl(logprobs, old_logprobs, advantages, response_mask, ref_logprobs):
    terms = clipped(logprobs, old_logprobs, advantages, 0.8, 1.2) + 0.04 * (logprobs - ref_logprobs)
    return ((terms * response_mask).sum(1) / response_mask.sum(1)).mean()


def padded_width(logprobs, old_logprobs, advantages, response_mask):
    return (clipped(logprobs, old_logprobs, advantages, 0.8, 1.2) * response_mask).mean()


def wrong_sign(logprobs, old_logprobs, advantages, response_mask):
    return -dapo(logprobs, old_logprobs, advantages, response_mask)


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_is_identified_and_no_other(name):
    verdict = conformance.identify(afterword.loss_function(name, norm_len=64))
    assert verdict.equals == (name.removesuffix("_ul"),)
    conformance.assert_conforms(afterword.loss_function(name, norm_len=64), name)
    assert ("norm_len 64" in str(verdict)) == (name == "dr_grpo")


@pytest.mark.parametrize(
    ("function", "intended", "differences"),
    [
        (wrong_aggregation, "dapo", {"aggregation": ("row_mean", "token_mean")}),
        (swapped_bounds, "dapo", {"clip_low": (0.28, 0.2), "clip_high": (0.2, 0.28)}),
        (wrong_kl, "grpo", {"kl_estimator": ("k1", "k3")}),
        (afterword.loss_function("ppo", dual_clip=3), "ppo", {"dual_clip": (3, None)}),
        (
            afterword.loss_function("grpo_tis", importance_cap=2),
            "grpo_tis",
            {"importance_cap": (2, 10)},
        ),
    ],
)
def test_a_planted_mistake_is_named(function, intended, differences):
    assert conformance.identify(function, intended).differences == differences
    unguided = conformance.identify(function)
    assert not unguided.equals and unguided.differences.keys() & differences.keys()


def test_a_missing_stop_gradient_is_named():
    assert "value of cispo, but not its gradient" in str(
        conformance.identify(missing_stop_gradient)
    )


@pytest.mark.parametrize("function", [padded_width, wrong_sign])
def test_a_mistake_that_no_choice_explains(function):
    verdict = conformance.identify(function)
    assert verdict.nearest is None and "no choice" in str(verdict)


def test_the_fixture(assert_conforms):
    assert_conforms(dapo, "dapo")
    assert_conforms(dapo, "ppo", clip_high=0.28)
    with pytest.raises(AssertionError, match=r"clip_high: 0\.28, where ppo has 0\.2"):
        assert_conforms(dapo, "ppo")


def test_the_commands(cli):
    this = Path(__file__)
    assert cli("check", f"{this}:dapo")[:2] == (0, "dapo equals dapo, in value and gradient.\n")
    status, out, _ = cli("check", f"{this}:wrong_aggregation", "--algorithm", "dapo")
    assert status == 1 and "aggregation: row_mean" in out
    assert all(name in cli("algorithms")[1] for name in [*PRESETS, "ilql"])
    assert "--kl-estimator          k3" in cli("algorithms", "grpo")[1]
    assert "--tau" in cli("algorithms", "ilql")[1]


def test_finite_differences_see_a_stop_gradient():
    conformance.assert_differentiable(dapo)
    with pytest.raises(AssertionError, match="differences give"):
        conformance.assert_differentiable(afterword.loss_function("cispo"))


def test_the_bandits_closed_forms():
    bandit = conformance.SoftmaxBandit(torch.tensor([0.0, 1.0, 0.3], dtype=torch.float64))
    logits, reference = torch.tensor([[0.5, -0.2, 0.1], [0.0, 0.3, 0.0]], dtype=torch.float64)
    conformance.assert_analytic_gradient(
        bandit.expected_reward, bandit.reward_gradient(logits), logits
    )
    conformance.assert_analytic_gradient(
        lambda x: bandit.kl(x, reference), bandit.kl_gradient(logits, reference), logits
    )

    generator, estimates = torch.Generator().manual_seed(0), []
    logits.requires_grad_()
    for _ in range(300):
        rewards, batch = bandit.sample(logits, 16, generator)
        advantages = afterword.objectives.rloo_advantages(rewards, torch.zeros(16).long())
        loss = afterword.loss_function("rloo")(**batch, advantages=advantages)
        estimates.append(-torch.autograd.grad(loss, logits)[0])
    conformance.assert_mean_close(torch.stack(estimates), bandit.reward_gradient(logits))
    with pytest.raises(AssertionError):
        conformance.assert_mean_close(torch.stack(estimates), 0.8 * bandit.reward_gradient(logits))
