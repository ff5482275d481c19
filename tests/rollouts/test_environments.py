import asyncio
import time

import pytest
import small_runs
import tiny
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import afterword
from afterword import Step, UsageError
from afterword.methods.policy_gradient import learner as pg_learner
from afterword.objectives import PRESETS


class TwoTurns:
    def reset(self, prompt):
        self.said = []

    def step(self, action):
        self.said.append(action)
        return "12", tiny.noise([self.said])[0], len(self.said) == 2


def test_observations_are_context_and_not_actions(train):
    run = train(env=TwoTurns, reward=None, steps=1, kl_coef=0.1)
    for row in run.watch.batches[0]:
        seen = [
            token for token, acted in zip(row.response_ids, row.is_action, strict=True) if not acted
        ]
        assert tiny.tokenizer().decode(seen) == "12" and not row.earlier
        assert len(row.sampler_logprobs) == len(row.action_ids) == len(row.response_ids) - 2
    assert run.metrics["mismatch/max"] < 1e-4 and run.metrics["turns/mean"] == 2
    assert run.metrics["tokens/trained"] == run.metrics["tokens/sampled"]


def test_sampled_ids_are_never_encoded_again(train):
    core = Tokenizer(
        models.BPE({"1": 0, "2": 1, "<eos>": 2, "a": 3, "b": 4, "ab": 5}, [("a", "b")])
    )
    core.decoder = decoders.Fuse()
    merging = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    model = tiny.fixed_logits_model([0.0, 0, 0, 30, 30, 0])
    run = train(model=model, tokenizer=merging, data=["1"], env=TwoTurns, max_new_tokens=2, steps=1)
    firsts = {row.response_ids[:2] for row in run.watch.batches[0] if row.completion[:2] == "ab"}
    assert firsts == {(3, 4)}


@pytest.mark.parametrize("drops_thinking", [False, True])
@pytest.mark.parametrize("fast_path", [True, False])
def test_each_turn_is_scored_in_the_context_that_it_was_sampled_in(
    train, drops_thinking, fast_path
):
    template = (
        tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
        if drops_thinking
        else tiny.TEMPLATE
    )
    settings = {"env": TwoTurns, "chat": True, "steps": 1, "max_new_tokens": 12, "group_size": 10}
    run = train(tokenizer=tiny.tokenizer(template=template), fast_path=fast_path, **settings)
    rows = run.watch.batches[0]
    assert any(row.earlier for row in rows) == drops_thinking and run.metrics["mismatch/max"] < 1e-4
    for row in rows:
        if row.earlier:
            assert 6 in row.earlier[0].response_ids and 6 not in row.prompt_ids
        elif 2 in row.action_ids[:-1]:  # the template's end of turn is the one that was sampled
            assert "<eos><eos>" not in tiny.tokenizer().decode(row.response_ids[:-1])


def test_an_episode_of_three_rows_counts_once_in_its_group(train, monkeypatch):
    lengths, seen, original = iter([3, 1]), [], pg_learner.token_advantages

    class Uneven:
        def reset(self):
            self.left = self.length = next(lengths)

        def step(self, action):
            self.left -= 1
            return Step(
                reward=float(self.length == 3 and not self.left), done=not self.left, context="h"
            )

    monkeypatch.setattr(
        pg_learner, "token_advantages", lambda *a: seen.append(original(*a)) or seen[-1]
    )
    run = train(
        algorithm="dr_grpo", env=Uneven, reward=None, prompts_per_step=1, group_size=2, steps=1
    )
    long, short = run.watch.batches[0]
    assert (len(long.rows), len(short.rows)) == (3, 1)
    advantages = seen[0][0]
    assert advantages[advantages != 0].tolist() == [0.5] * len(long.action_ids) + [-0.5] * len(
        short.action_ids
    )


@pytest.mark.parametrize("algorithm", [*PRESETS, "klpo"])
def test_every_online_method_takes_an_environment_in_any_batching(train, algorithm):
    settings = {"algorithm": algorithm, "env": small_runs.Forgetful, "steps": 1}
    whole, plain = train(**settings), train(**settings, fast_path=False, max_batch_tokens=1)
    assert tiny.relative_gap(whole.watch.gradients[0], plain.watch.gradients[0]) < 1e-4


@pytest.mark.parametrize(
    ("limit", "turns"), [({"max_turns": 3}, 3), ({"max_episode_tokens": 14}, 2)]
)
def test_limits_end_an_episode_as_cut_off_and_keep_its_reward(train, limit, turns):
    class Endless(TwoTurns):
        def step(self, action):
            return {"observation": "12", "reward": 1}

    model = tiny.fixed_logits_model([30.0 * (i == 7) for i in range(tiny.VOCABULARY)])
    run = train(
        model=model, data=["ab"], env=Endless, reward=None, max_new_tokens=4, steps=1, **limit
    )
    assert {(row.finish, row.reward, row.completion) for row in run.watch.batches[0]} == {
        ("length", turns, "12".join(["aaaa"] * turns))
    }


class Fragile(TwoTurns):
    def reset(self, prompt):
        self.said, self.prompt = [], prompt
        if prompt == "hd":
            raise KeyError("no such task")

    def step(self, action):
        if self.prompt == "ab":
            time.sleep(600)
        return "nonsense" if self.prompt == "e" else super().step(action)


class AsyncFragile(Fragile):
    async def step(self, action):
        await asyncio.sleep(600 * (self.prompt == "ab"))
        return super().step(action)


@pytest.mark.parametrize("env", [Fragile, AsyncFragile])
def test_a_failing_environment_is_named_and_loses_only_its_episode(train, capsys, env):
    run = train(env=env, env_timeout=0.5, prompts_per_step=6, group_size=2, steps=1, shuffle=False)
    failures = {
        row.prompt: row.notes.get("failure") for row in run.watch.batches[0] if row.reward is None
    }
    assert failures.keys() == {"ab", "hd", "e"} and run.metrics["grad_norm"] > 0
    assert (
        "timed out" in failures["ab"]
        and "KeyError" in failures["hd"]
        and "must return" in failures["e"]
    )
    warning = capsys.readouterr().err
    assert "Lost 6 of 12 rollouts" in warning and warning.count("2, first on ") == 3


def test_reward_reaches_the_turn_before_an_observation(train):
    class FirstWordCounts(TwoTurns):
        def step(self, action):
            self.said.append(action)
            return "12", float(len(self.said) == 2 and self.said[0] == "a"), len(self.said) == 2

    model = tiny.model(initializer_range=0.02)
    settings = {"env": FirstWordCounts, "max_new_tokens": 1, "precision": "fp32"}
    run = train(model=model, reward=None, group_size=32, steps=15, lr=0.01, **settings)
    assert (
        afterword.evaluate(model=run.folder, data=["ba", "dc"], samples=20, **settings)[
            "reward/mean"
        ]
        > 0.7
    )


def test_an_unfit_environment_is_refused_before_training(train):
    class Needy(TwoTurns):
        def reset(self, level): ...

    for env, message in (
        (Needy, "needs the argument 'level'"),
        (torch.nn.Identity, "reset and step"),
    ):
        with pytest.raises(UsageError, match=message):
            train(env=env)
