"""The pure functions against polgrad, in value and gradient, and their invariances."""

import dataclasses
import math

import polgrad
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from polgrad import advantages as their_advantages
from polgrad import kl as their_kl
from polgrad import losses as their_losses
from polgrad.aggregate import Aggregation, effective_token_weights, microbatch_token_weights

import afterword
from afterword import UsageError
from afterword import objectives as ops
from afterword._support import choices

AGGREGATIONS = {
    "token_mean": Aggregation.TOKEN_MEAN,
    "row_mean": Aggregation.SEQ_MEAN_TOKEN_MEAN,
    "row_sum": Aggregation.SEQ_MEAN_TOKEN_SUM,
    "fixed_length": Aggregation.TOKEN_SUM_NORM,
}
SURROGATES = {"clipped": "pg_clip", "plain": "pg", "reinforce": "reinforce", "cispo": "cispo"}


@st.composite
def batches(draw, holes=True):
    lengths = draw(st.lists(st.integers(1, 7), min_size=2, max_size=6))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    noise = torch.randn(5, len(lengths), 7, generator=generator, dtype=torch.float64)
    mask = torch.arange(7) < torch.tensor(lengths)[:, None]
    if holes:
        mask = mask.gather(1, torch.rand(mask.shape, generator=generator).argsort(1))
    old = -8 - noise[0].abs()
    return {
        "logprobs": old + draw(st.sampled_from([0, 1e-3, 0.3, 1.5])) * noise[1],
        "old_logprobs": old,
        "advantages": noise[2] if draw(st.booleans()) else noise[2, :, 0],
        "response_mask": mask,
        "ref_logprobs": old + noise[3],
        "rollout_logprobs": old + 1.5 * noise[4],
    }


def with_gradient(function, point):
    point = point.clone().requires_grad_()
    value = function(point)
    if not value.requires_grad:
        return value, None
    probe = torch.linspace(1, 2, value.numel(), dtype=value.dtype).view(value.shape)
    return value.detach(), torch.autograd.grad((value * probe).sum(), point)[0]


def assert_equal(ours, theirs, point):
    torch.testing.assert_close(
        with_gradient(ours, point), with_gradient(theirs, point), atol=1e-9, rtol=1e-12
    )


def assert_loss_equals(loss, config, batch):
    assert_equal(
        lambda x: loss(**batch | {"logprobs": x}),
        lambda x: their_losses.policy_loss(config, **batch | {"logprobs": x}).loss,
        batch["logprobs"],
    )


def test_the_presets_are_polgrads_and_the_commands():
    assert set(ops.PRESETS) == {*polgrad.ALGORITHMS, "dapo_ul"} == set(choices.PRESET_NAMES)
    for name, spec in polgrad.ALGORITHMS.items():
        objective = ops.PRESETS[name].objective
        assert objective.advantage == spec.advantage.replace("grpo", "group")
        if spec.kl_reward:
            expected = ("reward", spec.kl_reward.kind.value, spec.kl_reward.coef)
            assert (objective.kl_placement, objective.kl_estimator, objective.kl_coef) == expected
        if spec.advantage == "grpo":
            assert objective.normalize_advantages == (spec.advantage_config.scale == "std")


@pytest.mark.parametrize("name", ops.PRESETS)
@given(batch=batches())
def test_each_preset(name, batch):
    config = dataclasses.replace(polgrad.ALGORITHMS[name.removesuffix("_ul")].loss, norm_len=9)
    assert_loss_equals(afterword.loss_function(name, norm_len=9), config, batch)


@pytest.mark.parametrize("surrogate", SURROGATES)
@pytest.mark.parametrize("ratio", ["token", "sequence", "sequence_token"])
@given(
    batch=batches(),
    aggregation=st.sampled_from(list(AGGREGATIONS)),
    estimator=st.sampled_from(["k1", "k2", "k3", "abs"]),
    level=st.sampled_from(["token", "sequence"]),
)
def test_every_combination_of_choices(surrogate, ratio, batch, aggregation, estimator, level):
    ratio = "token" if surrogate == "reinforce" else ratio
    objective = ops.Objective(
        ratio=ratio,
        surrogate=surrogate,
        clip_low=0.1,
        clip_high=0.3,
        dual_clip=2.0,
        importance_cap=1.5,
        importance_level=level,
        kl_coef=0.3,
        kl_estimator=estimator,
    )
    clips = {"clipped": polgrad.ClipConfig(0.1, 0.3, 2.0), "cispo": polgrad.ClipConfig(0.1, 0.3)}
    config = their_losses.PolicyLossConfig(
        their_losses.RatioKind(ratio),
        their_losses.SurrogateKind(SURROGATES[surrogate]),
        clips.get(surrogate),
        AGGREGATIONS[aggregation],
        norm_len=9,
        is_correction=their_losses.ISCorrectionConfig(1.5, level),
        kl=their_kl.KLLossConfig(their_kl.KLEstimator(estimator), 0.3),
    )

    def loss(**inputs):
        terms = ops.token_losses(objective, **inputs)
        return ops.aggregate(terms, inputs["response_mask"], aggregation, norm_len=9)

    assert_loss_equals(loss, config, batch)


@given(
    sizes=st.lists(st.integers(2, 5), min_size=1, max_size=4),
    seed=st.integers(0, 999),
    normalize=st.booleans(),
)
def test_row_advantages(sizes, seed, normalize):
    generator = torch.Generator().manual_seed(seed)
    groups = (7 * torch.repeat_interleave(torch.tensor(sizes)))[
        torch.randperm(sum(sizes), generator=generator)
    ]
    rewards = torch.randn(len(groups), generator=generator, dtype=torch.float64)
    config = their_advantages.GroupNormConfig(scale="std" if normalize else "none")
    assert_equal(
        lambda r: ops.group_advantages(r, groups, normalize=normalize),
        lambda r: their_advantages.grpo_advantages(r, groups, config),
        rewards,
    )
    assert_equal(
        lambda r: ops.rloo_advantages(r, groups),
        lambda r: their_advantages.rloo_advantages(r, groups),
        rewards,
    )
    plus = their_advantages.ReinforcePPConfig(normalize)
    for ids in (None, groups):
        assert_equal(
            lambda r, ids=ids: ops.reinforce_pp_advantages(r, ids, normalize=normalize),
            lambda r, ids=ids: their_advantages.reinforce_pp_advantages(r, ids, config=plus),
            rewards,
        )


@given(batch=batches(holes=False), clip=st.sampled_from([None, 0.2]))
def test_token_functions(batch, clip):
    mask, x, y, z = (
        batch[k] for k in ("response_mask", "logprobs", "ref_logprobs", "old_logprobs")
    )
    config, mean = their_advantages.GAEConfig(0.9, 0.8), Aggregation.TOKEN_MEAN
    pairs = [
        (
            lambda v: torch.stack(ops.gae(y, v, mask, gamma=0.9, lam=0.8)),
            lambda v: torch.stack(their_advantages.gae(y, v, config=config, response_mask=mask)),
        ),
        (lambda v: ops.whiten(v, mask), lambda v: their_advantages.whiten(v, mask)),
        (
            lambda v: ops.broadcast_to_tokens(v[:, 0], mask),
            lambda v: their_advantages.broadcast_to_tokens(v[:, 0], mask),
        ),
        (
            lambda v: ops.kl_in_reward(z, v, y, mask, "k3", 0.2),
            lambda v: their_kl.kl_in_reward(
                z, v, y, their_kl.KLEstimator.K3, 0.2, response_mask=mask
            ),
        ),
        (
            lambda v: ops.aggregate(ops.kl_estimate(v, y, mask, "reverse"), mask, "token_mean"),
            lambda v: their_kl.reverse_kl_grad_surrogate(v, y, mean, response_mask=mask),
        ),
        (
            lambda v: ops.aggregate(ops.value_loss(v, z, y, mask, clip=clip), mask, "token_mean"),
            lambda v: their_losses.value_loss(v, z, y, mask, clip_eps=clip, aggregation=mean).loss,
        ),
    ]
    for ours, theirs in pairs:
        assert_equal(ours, theirs, x)


@pytest.mark.parametrize(("ours", "theirs"), AGGREGATIONS.items())
@given(batch=batches())
def test_weights(ours, theirs, batch):
    mask = batch["response_mask"]
    sizes = [1, len(mask) - 1]
    torch.testing.assert_close(
        ops.token_weights(mask, ours, norm_len=9),
        effective_token_weights(mask, theirs, norm_len=9),
        atol=1e-12,
        rtol=0,
    )
    torch.testing.assert_close(
        ops.naive_microbatch_weights(mask, ours, sizes, norm_len=9),
        microbatch_token_weights(mask, theirs, sizes, norm_len=9),
        atol=1e-12,
        rtol=0,
    )


def spread(tensor, mask):
    """The same actions with a hole after every column, and NaN wherever the mask is off."""
    if tensor.ndim == 1:
        return tensor
    filler = False if tensor.dtype == torch.bool else math.nan
    return torch.stack(
        [tensor.masked_fill(~mask, filler), torch.full_like(tensor, filler)], 2
    ).flatten(1)


@pytest.mark.parametrize("name", ops.PRESETS)
@given(batch=batches())
def test_holes_and_nan_padding_change_no_loss(name, batch):
    loss = afterword.loss_function(name, norm_len=9)
    holed = {key: spread(tensor, batch["response_mask"]) for key, tensor in batch.items()}
    value, gradient = with_gradient(lambda x: loss(**holed | {"logprobs": x}), holed["logprobs"])
    expected = with_gradient(lambda x: loss(**batch | {"logprobs": x}), batch["logprobs"])
    torch.testing.assert_close((value, gradient[:, ::2]), expected)
    assert not gradient[~holed["response_mask"]].any()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, mask: ops.gae(y, x, mask, gamma=0.9, lam=0.8)[0],
        lambda x, y, mask: ops.whiten(x, mask),
        lambda x, y, mask: ops.reward_to_go(x, mask),
        lambda x, y, mask: ops.value_loss(x, y, 2 * y, mask, clip=0.2),
        lambda x, y, mask: ops.kl_estimate(x, y, mask, "reverse", weights=y),
    ],
)
@given(batch=batches())
def test_holes_and_nan_padding_change_no_token_function(function, batch):
    mask, y = batch["response_mask"], batch["ref_logprobs"]
    assert_equal(
        lambda x: function(spread(x, mask), spread(y, mask), spread(mask, mask))[:, ::2],
        lambda x: function(x, y, mask),
        batch["logprobs"],
    )


def test_reward_passes_over_observations():
    mask = torch.tensor([[1, 1, 0, 0, 1, 1]]).bool()
    rewards = ops.terminal_rewards(torch.ones(1), mask)
    assert ops.gae(rewards, torch.zeros(1, 6), mask, gamma=1, lam=1)[1].tolist() == [
        [1, 1, 0, 0, 1, 1]
    ]


@pytest.mark.parametrize("name", ops.PRESETS)
@pytest.mark.parametrize("stream", ["old_logprobs", "ref_logprobs", "rollout_logprobs"])
@pytest.mark.parametrize("gap", [100, -100])
def test_a_log_ratio_of_100_leaves_the_gradient_finite(name, stream, gap):
    logprobs, mask = torch.full((2, 2), -101.0), torch.tensor([[True, False], [True, False]])
    streams = dict.fromkeys(["old_logprobs", "ref_logprobs", "rollout_logprobs"], logprobs)
    inputs = streams | {
        stream: logprobs + gap,
        "advantages": torch.tensor([1.0, -1.0]),
        "response_mask": mask,
    }
    loss = afterword.loss_function(name, norm_len=2)
    value, gradient = with_gradient(lambda x: loss(logprobs=x, **inputs), logprobs)
    assert value.dtype == torch.float32 and value.isfinite() and gradient.norm().isfinite()
    assert not gradient[:, 1].any()


@pytest.mark.parametrize(
    ("estimator", "expected"), [("k3", 0.4), ("k2", 0.1978), ("reverse", 0.1978), ("k1", 0)]
)
def test_which_kl_each_estimator_pulls_along(estimator, expected):
    def expectation(logits):
        logprobs = logits.log_softmax(0)[None]
        terms = ops.kl_estimate(
            logprobs, torch.full((1, 2), math.log(0.5)), torch.ones(1, 2).bool(), estimator
        )
        return (logprobs.exp().detach() * terms).sum()

    gradient = with_gradient(expectation, torch.tensor([0.9, 0.1]).log())[1]
    assert gradient[0].item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "function", [ops.group_advantages, ops.rloo_advantages, ops.reinforce_pp_advantages]
)
def test_equal_rewards_give_exactly_zero(function):
    rewards = torch.tensor([0.7] * 8 + [0.3] * 6 + [0.9])
    assert function(rewards, torch.tensor([0] * 8 + [1] * 6 + [2])).tolist() == [0] * 15
    assert not ops.whiten(torch.full((2, 7), 0.7), torch.ones(2, 7).bool()).any()


def test_small_helpers():
    assert ops.overlong_penalty(torch.tensor([3, 6, 8, 10]), 10, 4).tolist() == [0, 0, -0.5, -1]
    assert ops.adapted_kl_coef(1.0, kl=9, target=1) == pytest.approx(1.02)
    assert ops.adapted_kl_coef(1.0, kl=0.9, target=1) == pytest.approx(0.99)
    returns, mask = torch.tensor([[0.0, 2, 4]]), torch.ones(1, 3).bool()
    assert ops.explained_variance(returns / 2, returns, mask) == 0.75


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"response_mask": torch.tensor([[True] * 3, [False] * 3])}, "Row 1 of response_mask"),
        ({"response_mask": torch.ones(2, 3)}, "must be a boolean"),
        ({"old_logprobs": torch.zeros(2, 4)}, r"old_logprobs .* found \[2, 4\]"),
        ({"advantages": torch.zeros(3)}, r"advantages .* found \[3\]"),
        ({"ref_logprobs": torch.full((2, 3), -math.inf)}, "ref_logprobs is not finite"),
        ({"ref_logprobs": None}, "pass ref_logprobs"),
    ],
)
def test_bad_tensors_are_named(change, message):
    inputs = dict.fromkeys(
        ["logprobs", "old_logprobs", "ref_logprobs", "advantages"], torch.zeros(2, 3)
    )
    with pytest.raises(UsageError, match=message):
        afterword.loss_function("grpo")(
            **inputs | {"response_mask": torch.ones(2, 3).bool()} | change
        )
