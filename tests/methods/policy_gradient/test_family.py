"""Every preset and option of the policy-gradient family, in training."""

import pytest
import tiny
import torch

import afterword
from afterword import objectives as ops
from afterword.conformance import SoftmaxBandit
from afterword.objectives.advantages import token_advantages


@pytest.mark.parametrize("name", ops.PRESETS)
def test_every_preset_solves_the_bandit(train, name):
    bandit = SoftmaxBandit(torch.tensor([0.2, 0.5, 0.0, 1.0, 0.4]))
    model = tiny.fixed_logits_model([0.0] * 5).requires_grad_(False)
    logits = model.lm_head.bias.requires_grad_()
    train(
        algorithm=name,
        model=model,
        data=["<unk>"],
        max_new_tokens=1,
        group_size=8,
        steps=25,
        lr=0.15,
        reward=lambda completion_ids: [bandit.rewards[arm] for (arm,) in completion_ids],
    )
    assert bandit.expected_reward(logits) > 0.9  # from 0.42


def test_the_critic_learns_to_explain_the_return(train):
    run = train(
        algorithm="ppo",
        reward=lambda prompts: [len(p) / 3 for p in prompts],
        steps=25,
        max_new_tokens=2,
        prompts_per_step=6,
        value_lr=0.01,
        value_clip=0.5,
        lr=3e-3,
    )
    explained = [
        line["value/explained_variance"] for line in tiny.lines(run.folder / "metrics.jsonl")
    ]
    assert explained[0] == 0 and explained[-1] > 0.7


def test_the_entropy_bonus_raises_entropy(train):
    settings = {"reward": lambda prompts: [0] * len(prompts), "steps": 8, "lr": 3e-3}
    assert (
        train(**settings, entropy_coef=0.1).metrics["entropy"]
        > train(**settings).metrics["entropy"] + 0.2
    )


def test_the_kl_coefficient_follows_its_target(train):
    def last_coef(target):
        return train(kl_coef=0.1, kl_target=target, lr=0.01, steps=5).metrics["kl/coef"]

    assert last_coef(1e-3) > 0.1 > last_coef(1e3)


def test_kl_in_the_reward_worked_example():
    """Row 0 earns 1 and pays 0.1 and 0.2; row 1 earns 0 and pays 0.3."""
    rewards, groups = torch.tensor([1.0, 0.0]), torch.zeros(2).long()
    mask, penalties = torch.tensor([[1, 1], [1, 0]]).bool(), torch.tensor([[-0.1, -0.2], [-0.3, 0]])

    def advantages(name):
        return token_advantages(
            ops.PRESETS[name].objective, rewards, groups, mask, penalties, None
        )[0][mask]

    torch.testing.assert_close(advantages("rloo"), torch.tensor([1.0, 1, -1]))
    to_go = torch.tensor([0.7, 0.8, -0.3])
    torch.testing.assert_close(advantages("reinforce_pp"), (to_go - to_go.mean()) / to_go.std())


def test_tied_groups_are_replaced_a_bounded_number_of_times(train):
    def reward(prompts, completions):
        return [x * (len(p) > 2) for p, x in zip(prompts, tiny.noise(completions), strict=True)]

    run = train(reward=reward, resample_tied=5, shuffle=False, steps=1)
    assert [row.prompt for row in run.watch.batches[0][::4]] == ["cab d", "abc 12", "fg fg"]
    assert run.metrics["groups/resampled"] == 3 and run.metrics["groups/tied"] == 0.5
    hopeless = train(reward="regex:x", resample_tied=2, steps=1)
    assert hopeless.metrics["groups/resampled"] == 6 and len(hopeless.watch.batches[0]) == 12


def test_cut_off_rows_can_be_penalised_and_left_out(train):
    run = train(mask_truncated=True, overlong_buffer=4, max_new_tokens=14, steps=1)
    rows = run.watch.batches[0]
    ended = [row for row in rows if row.finish == "eos"]
    assert 0 < len(ended) < len(rows)
    assert run.metrics["tokens/trained"] == sum(len(row.response_ids) for row in ended)
    for row in rows:
        penalty = min(0, (10 - len(row.response_ids)) / 4)
        assert row.reward == pytest.approx(row.reward_parts["noise"] + penalty)


def test_your_own_loss_and_advantages_give_the_presets_gradient(train):
    def loss(logprobs, old_logprobs, advantages, response_mask):
        ratio = (logprobs - old_logprobs).exp()
        terms = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.28) * advantages)
        return terms[response_mask].mean()

    def advantages(rewards):
        groups = rewards.view(-1, 4)
        return (
            (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
        ).flatten()

    settings = {"steps": 1, "update_epochs": 2, "max_batch_tokens": 20, "max_new_tokens": 14}
    preset, own = train(**settings), train(**settings, loss=loss, advantage_function=advantages)
    assert own.metrics["loss"] == pytest.approx(preset.metrics["loss"], abs=1e-5)
    for ours, theirs in zip(own.watch.gradients, preset.watch.gradients, strict=True):
        assert tiny.relative_gap(ours, theirs) < 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": lambda logprobs: logprobs}, "must return a scalar"),
        ({"loss": lambda logits: logits}, "needs the argument 'logits'"),
        ({"loss": lambda logprobs: logprobs.sum(), "clip_low": 0.1}, "clip_low would be ignored"),
        ({"loss": lambda logprobs: logprobs.sum(), "kl_coef": 0.1}, "kl_coef would be ignored"),
        (
            {"advantage_function": lambda rewards: rewards[:2]},
            r"advantages must have .* found \[2\]",
        ),
    ],
)
def test_a_faulty_function_of_your_own_is_named(train, settings, message):
    with pytest.raises(afterword.UsageError, match=message):
        train(**settings)
