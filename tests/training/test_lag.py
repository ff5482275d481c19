"""Runs that sample ahead. Barriers, and not clocks, show what overlaps."""

import asyncio
import signal
import sys
import threading
from collections import Counter
from itertools import count

import pytest
import small_runs
import tiny
import torch
from chats import user
from faulty_agent import post

import afterword
from afterword.objectives.centring import centred_scores


def column(folder, name):
    return [line.get(name) for line in tiny.lines(folder / "metrics.jsonl")]


def rows(run):
    return [[x.row for x in batch[::4]] for batch in run.watch.batches]


def test_the_rewards_of_four_steps_wait_together_and_the_lag_stops_at_3(tmp_path):
    together, calls = threading.Barrier(4, timeout=60), count()

    def slow(completions):
        next(calls)
        together.wait()
        return tiny.noise(completions)

    run = tiny.train(tmp_path / "lag", reward=slow, steps=8, max_lag=3)
    assert column(run.folder, "lag/max") == column(run.folder, "lag/mean") == [0, 1, 2] + [3] * 5
    assert next(calls) == 8  # nothing is started that will not be trained on
    assert rows(run) == rows(plain := tiny.train(tmp_path / "plain", steps=8))
    assert "lag/max" not in plain.metrics and "off_policy" not in plain.settings
    assert run.settings["off_policy"] == "centring" and "clip_high" not in run.settings
    mismatches = column(run.folder, "mismatch/max")  # staleness is not a mismatch
    assert mismatches[0] < 1e-4 and mismatches[1:] == [None] * 7
    assert min(column(run.folder, "lag/gap")[1:]) > 1e-3
    again = tiny.train(tmp_path / "again", steps=8, max_lag=3)
    weights = map(small_runs.weights, (run.folder, again.folder))
    torch.testing.assert_close(*weights, atol=0, rtol=0)  # whatever the timing


def test_episodes_of_later_steps_go_on_while_the_model_trains(tmp_path):
    made, trained = count(), threading.Event()

    class Stuck:
        """The first three steps' episodes all begin. Only the first step's can end."""

        def reset(self, prompt):
            self.is_held, self.turns = prompt != tiny.PROMPTS[0], 0
            next(made)

        def step(self, action):
            self.turns += 1
            assert not self.is_held or trained.wait(60)
            return "?", action.count("a"), self.turns == 2

    release = small_runs.on("on_update", 1, trained.set)
    settings = {"prompts_per_step": 1, "shuffle": False, "steps": 5, "callbacks": [release]}
    run = tiny.train(tmp_path, env=Stuck, max_lag=2, **settings)
    assert next(made) == 20 and column(tmp_path, "reward/unscored") == [0] * 5
    assert max(column(tmp_path, "lag/max")) == 2
    for step, batch in enumerate(run.watch.batches, 1):
        for episode in batch:
            assert len(episode.record.tensors["ids"]) == len(episode.action_ids)
            assert step - 3 <= min(episode.sampler_versions) <= max(episode.sampler_versions) < step


def test_an_agents_reply_is_labelled_with_the_weights_that_drew_it(tmp_path):
    trained, weights = threading.Event(), [tiny.model()]

    async def agent(base_url, api_key, prompt):
        await post(base_url, api_key, [user(prompt)])
        if prompt != tiny.PROMPTS[0]:
            await asyncio.to_thread(trained.wait, 60)
        await post(base_url, api_key, [user("?")])

    class Keep(afterword.Callback):
        def on_update(self, run):
            weights.append(tiny.model())
            weights[-1].load_state_dict(run.model.state_dict())
            trained.set()

    settings = {"prompts_per_step": 1, "group_size": 2, "shuffle": False, "steps": 3, "lr": 0.01}
    run = tiny.train(tmp_path, agent=agent, max_lag=2, callbacks=[Keep()], **settings)
    assert all(x.sampler_versions[-1] == 1 for x in run.watch.batches[1])
    for x in (x for batch in run.watch.batches for x in batch):
        places = [(row, offset) for row in x.rows for offset in row.action_offsets]
        for (row, offset), version, logprob in zip(
            places, x.sampler_versions, x.sampler_logprobs, strict=True
        ):
            ids = torch.tensor([row.prompt_ids + row.response_ids[:offset]])
            expected = weights[version](ids).logits[0, -1].log_softmax(-1)[row.response_ids[offset]]
            assert logprob == pytest.approx(expected.item(), abs=1e-4)


def test_the_gradient_of_a_stale_batch_is_that_of_the_formula(tmp_path):
    """The reference is transformers' own forward pass, with all the logits."""
    expected, reference = [], tiny.model()

    class Recompute(afterword.Callback):
        def on_batch(self, run, batch):
            reference.load_state_dict(run.model.state_dict())
            reference.zero_grad()
            rewards = torch.tensor([x.reward for x in batch]).view(3, 4)
            advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
            for x, advantage in zip(batch, advantages, strict=True):
                logits = reference(torch.tensor([x.prompt_ids + x.response_ids])).logits[0]
                log_p = (logits[len(x.prompt_ids) - 1 : -1, : tiny.VOCABULARY] / 0.8).log_softmax(
                    -1
                )
                own = log_p.gather(1, torch.tensor(x.response_ids)[:, None])[:, 0]
                ids, log_q = x.record.tensors["ids"], x.record.tensors["logprobs"]
                if run.step == 1:
                    torch.testing.assert_close(log_q, log_p.topk(8).values, atol=1e-4, rtol=0)
                log_q_a = torch.tensor(x.sampler_logprobs)
                scores = centred_scores(own, log_q_a, log_p.gather(1, ids), log_q)
                (-advantage * scores.sum() / len(batch)).backward()
            expected.append(tiny.flat_gradient(reference))

    settings = {"aggregation": "row_sum", "normalize_advantages": False, "temperature": 0.8}
    settings |= {"steps": 3, "max_lag": 2, "lr": 0.02, "callbacks": [Recompute()], "device": "cpu"}
    for name, path in {"fast": {"max_batch_tokens": 24}, "plain": {"fast_path": False}}.items():
        expected.clear()
        run = tiny.train(tmp_path / name, **settings, **path)
        assert run.metrics["lag/untrusted"] > 0.05
        assert max(map(tiny.relative_gap, run.watch.gradients, expected)) < 1e-4


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "rloo"])
def test_without_a_lag_centring_leaves_the_gradient_as_it_is(tmp_path, algorithm):
    settings = {"algorithm": algorithm, "entropy_coef": 0.1, "kl_coef": 0.5}
    runs = [tiny.train(tmp_path / x, **settings, off_policy=x) for x in ("centring", "none")]
    assert max(map(tiny.relative_gap, *(run.watch.gradients for run in runs))) < 1e-3


@pytest.mark.parametrize("resample_tied", [0, 2])
def test_stops_and_resumes_neither_skip_a_prompt_nor_repeat_one(tmp_path, resample_tied):
    data = [a + b + c for a in "abcdef" for b in "abcdef" for c in "abcd"]
    settings = {"data": data, "reward": "regex:a.a", "resample_tied": resample_tied, "max_lag": 3}
    settings |= {"shuffle": False, "resume": True, "checkpoint_every": 1}
    for step, event in [(2, "on_gradient"), (3, "on_step"), (4, "on_batch")]:
        with pytest.raises(ZeroDivisionError):
            crash = small_runs.on(event, step, small_runs.crash)
            tiny.train(tmp_path, **settings, steps=9, callbacks=[crash])
    for steps in (4, 8):  # fewer than were started, and then more
        tiny.train(tmp_path, **settings, steps=steps)
    prompts = Counter(line["prompt"] for line in tiny.lines(tmp_path / "samples.jsonl"))
    assert prompts == dict.fromkeys(data[: len(prompts)], 4)
    assert len(prompts) == 24 + sum(filter(None, column(tmp_path, "groups/resampled")))
    assert (len(prompts) > 24) == bool(resample_tied)


def test_a_reward_that_fails_ahead_stops_the_run_at_its_own_step(tmp_path):
    def brittle(completions, trainer_state):
        if trainer_state.global_step == 1:  # the weights that sample step 4
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        return tiny.noise(completions)

    stdout = sys.stdout
    with pytest.raises(afterword.UsageError, match=r"main thread.*--reward-workers"):
        tiny.train(tmp_path, reward=brittle, steps=9, max_lag=2)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-000003"]
    assert sys.stdout is stdout


def test_a_run_that_stops_early_abandons_the_episodes_ahead(tmp_path):
    never = threading.Event()

    class Endless:
        def reset(self, prompt):
            self.hangs = prompt != tiny.PROMPTS[0]

        def step(self, action):
            return "?", float(self.hangs and never.wait()), True

    class Stop(afterword.Callback):
        def on_step(self, run, metrics):
            run.stop()

    stdout, settings = sys.stdout, {"prompts_per_step": 1, "shuffle": False, "env_timeout": 1e4}
    run = tiny.train(tmp_path, env=Endless, max_lag=2, steps=9, callbacks=[Stop()], **settings)
    never.set()
    assert run.step == 1 and sys.stdout is stdout


@pytest.mark.parametrize("name", ["klpo-lora", "klpo-env", "ppo", "dapo-lora"])
def test_other_methods_take_a_lag(tmp_path, name):
    settings = {"updates_per_batch": None} if name == "klpo-env" else {}
    small_runs.train(name, tmp_path, max_lag=1, **settings)
    assert max(column(tmp_path, "lag/max")) <= 1 and all(column(tmp_path, "grad_norm")[:1])
    assert max(filter(None, column(tmp_path, "mismatch/max")), default=0) < 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clip_high": 0.3}, "clip_high would be ignored.*--off-policy none"),
        ({"off_policy": "centring", "loss": lambda logprobs: logprobs.sum()}, "your own loss"),
        ({"algorithm": "klpo", "off_policy": "none"}, "ignored by the algorithm klpo"),
        ({"algorithm": "klpo", "updates_per_batch": 2}, "hidden.*--record sparse"),
        ({"algorithm": "sft"}, "would be ignored"),
        ({"max_lag": -1}, "max_lag cannot be -1"),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(afterword.UsageError, match=message):
        tiny.train(tmp_path, **{"max_lag": 2} | settings)
