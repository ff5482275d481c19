"""The unlikelihood term on groups in which every completion failed."""

import math

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import afterword
from afterword.engine.failed_groups import (
    failed_groups,
    lone_unlikelihood_advantages,
    unlikelihood_advantages,
)


def sample(group, reward, token=0, logprob=-1.0, **fields):
    own = {"prompt_ids": (group,), "response_ids": (token,), "sampler_logprobs": (logprob,)}
    return afterword.Trajectory(**own | fields, group=group, reward=reward)


SUCCESS = [sample(9, 1.0), sample(9, 0.0, 1)]


@given(
    logits=st.lists(st.floats(-1, 1), min_size=4, max_size=4),
    drawn=st.lists(st.integers(0, 1), min_size=2, max_size=6),
)
def test_its_gradient_is_that_of_the_log_of_the_probability_left(logits, drawn):
    logits = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    logprobs = logits.log_softmax(0)
    group = [sample(0, 0.0, token, logprobs[token].item()) for token in drawn]
    advantages = unlikelihood_advantages(group + SUCCESS)
    assert advantages[len(drawn) :] == [0, 0]
    ours = (torch.tensor(advantages[: len(drawn)], dtype=torch.float64) * logprobs[drawn]).sum()
    left = 1 - logprobs[sorted(set(drawn))].exp().sum()
    gradients = [
        torch.autograd.grad(x, logits, retain_graph=True) for x in (ours, len(drawn) * left.log())
    ]
    torch.testing.assert_close(*gradients)


@given(logits=st.lists(st.floats(-1, 1), min_size=3, max_size=3), gap=st.floats(0.1, 100))
def test_a_lone_failure_raises_the_log_of_the_probability_left(logits, gap):
    logits = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    logprobs = logits.log_softmax(0)
    drawn = [sample(token, None, token, logprobs[token].item()) for token in range(3)]
    for is_normalised, scale in ((True, 1), (False, gap)):
        advantages = lone_unlikelihood_advantages(drawn, [-gap, 0, -gap], is_normalised)
        ours = (torch.tensor(advantages, dtype=torch.float64) * logprobs).sum()
        left = scale * (1 - logprobs[[0, 2]].exp()).log().sum()
        gradients = [torch.autograd.grad(x, logits, retain_graph=True) for x in (ours, left)]
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("rewards", [[0, 0, 0], [0.7, 0.8, 0.9]])
def test_no_lone_sample_has_failed_among_equal_or_graded_rewards(rewards):
    assert not any(lone_unlikelihood_advantages([sample(0, x) for x in rewards], rewards, False))


def test_it_is_bounded_where_the_model_is_certain():
    assert unlikelihood_advantages([sample(0, 0.0, logprob=0.0)] * 2 + SUCCESS)[:2] == [-20, -20]


def test_only_a_tie_at_the_lowest_reward_of_its_task_has_failed():
    def tied(group, reward, task=""):
        return [sample(group, reward, task=task)] * 2

    assert failed_groups(tied(0, 0.0)) == []
    assert failed_groups(tied(0, -2.0) + tied(1, 0.5) + tied(2, 1.0) + SUCCESS) == [[0, 1]]
    assert failed_groups(tied(0, 0.0, "other") + SUCCESS) == []
    assert failed_groups([sample(0, 0.0), sample(0, None), *SUCCESS]) == []


def test_episodes_whose_probabilities_do_not_add_up_are_left_alone():
    observed = sample(0, 0.0, response_ids=(1, 2), is_action=(True, False))
    elsewhere = sample(0, 0.0, prompt_ids=(7,))
    for other in (observed, elsewhere):
        assert not any(unlikelihood_advantages([sample(0, 0.0), other, *SUCCESS]))


@pytest.mark.parametrize("own", [{}, {"algorithm": "dapo"}, {"normalize_advantages": False}])
def test_the_default_algorithm_moves_a_model_off_a_wrong_reply(train, own):
    def reward(prompts):
        return [float(prompt == "ab") for prompt in prompts]

    logits = [5.0 * (token == 8) for token in range(tiny.VOCABULARY)]
    sizes = {"prompts_per_step": 2, "max_new_tokens": 1, "steps": 4, "lr": 0.03}
    run = train(
        model=tiny.fixed_logits_model(logits), data=["ab", "cd"], reward=reward, **sizes, **own
    )
    lines = tiny.lines(run.folder / "metrics.jsonl")
    assert all(line["groups/failed"] == 0.5 for line in lines)
    assert math.isclose(lines[-1]["entropy"], lines[0]["entropy"]) == bool(own)
    assert own or lines[-1]["entropy"] > 1.2 * lines[0]["entropy"]


@pytest.mark.parametrize("coef", [None, 0.5])
def test_a_critic_in_place_of_groups_has_the_term_only_if_it_is_asked_for(train, coef):
    def advantages(**own):
        logits = [5.0 * (token == 8) for token in range(tiny.VOCABULARY)]
        run = train(
            model=tiny.fixed_logits_model(logits),
            reward=lambda completions: [place % 2 for place in range(len(completions))],
            **{"advantage": "gae", "max_new_tokens": 1, "steps": 1} | own,
        )
        return [line["advantage"] for line in tiny.lines(run.folder / "samples.jsonl")]

    assert (advantages(unlikelihood_coef=coef) == advantages(algorithm="dapo")) == (coef is None)


def test_memory_rl_pushes_a_failed_answer_down_by_its_odds(train):
    def reward(completions):
        return [place % 2 for place in range(len(completions))]

    def first_batch(**own):
        settings = {"memory": True, "data": tiny.EPISODES, "group_size": None, "reward": reward}
        logits = [5.0 * (token == 8) for token in range(tiny.VOCABULARY)]
        settings |= {"model": tiny.fixed_logits_model(logits), "max_new_tokens": 1}
        run = train(**settings, stages=[{"steps": 1}], steps=1, gamma=0, **own)
        return run.watch.batches[0], tiny.lines(run.folder / "samples.jsonl")

    (answers, lines), (_, plain) = first_batch(), first_batch(unlikelihood_coef=0)
    chances = [math.exp(x.sampler_logprobs[0]) * (1 - x.reward) for x in answers]
    added = [x["advantage"] - y["advantage"] for x, y in zip(lines, plain, strict=True)]
    assert max(chances) > 0.1
    odds = [p / (1 - p) for p in chances]
    assert added == pytest.approx([0.5 * (sum(odds) / len(odds) - x) for x in odds], abs=2e-3)
