"""Episodes in lock step, and each at its own pace."""

import asyncio
import itertools
import sqlite3
import threading
import time

import pytest
import tiny
import torch

from afterword import UsageError


class Echo:
    def reset(self):
        self.turns, self.database = 0, sqlite3.connect(":memory:")  # usable on one thread only

    def step(self, action):
        self.turns += 1
        time.sleep(len(action) % 3 / 200)
        (size,) = self.database.execute("select length(?)", [action]).fetchone()
        return f" {size}?", action.count("a"), self.turns == 2 + size % 3


class AsyncEcho(Echo):
    async def reset(self):
        super().reset()

    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


@pytest.mark.parametrize("env", [Echo, AsyncEcho])
def test_both_paces_play_the_same_episodes_and_read_each_token_once(train, env):
    threads = threading.active_count()
    runs = [train(env=env, reward=None, steps=1, lock_step=each) for each in (True, False)]
    together, apart = (run.watch.batches[0] for run in runs)
    assert [(x.rows, x.reward) for x in apart] == [(x.rows, x.reward) for x in together]
    assert len({len(x.turns) for x in apart}) > 1 and None not in {x.reward for x in apart}
    torch.testing.assert_close(*(run.watch.gradients for run in runs), atol=1e-5, rtol=1e-4)
    prompts = sum(map(len, {x.prompt_ids for x in together}))
    later = sum(x.is_action.count(False) + len(x.turns) - 1 for x in together)
    assert 0.9 * (prompts + later) <= runs[0].metrics["tokens/prefilled"] <= prompts + later
    assert runs[1].metrics["mismatch/max"] < 1e-4
    assert threading.active_count() <= threads + 1  # the event loop's


def test_an_episode_ends_while_anothers_tool_is_blocked(train):
    numbers, other_is_done = itertools.count(), threading.Event()

    class Blocking:
        def reset(self):
            self.is_slow, self.turns = next(numbers) == 0, 0

        def step(self, action):
            self.turns += 1
            if self.is_slow:
                return "", float(other_is_done.wait(30)), True
            if self.turns == 5:
                other_is_done.set()
            return "?", 0.0, self.turns == 5

    run = train(
        env=Blocking, reward=None, steps=1, prompts_per_step=1, group_size=2, lock_step=False
    )
    assert sorted((len(x.turns), x.reward) for x in run.watch.batches[0]) == [(1, 1.0), (5, 0.0)]


def test_a_hang_an_error_and_an_exit_each_cost_one_episode(train, capsys):
    numbers, release = itertools.count(), threading.Event()

    class Faulty:
        def reset(self):
            self.number = next(numbers)

        def step(self, action):
            print("noise")
            if self.number == 0:
                release.wait()
            if self.number in (1, 2):
                raise (SystemExit if self.number == 1 else KeyError)(3)
            return "", action.count("a"), True

    run = train(env=Faulty, reward=None, steps=1, lock_step=False, env_timeout=1)
    release.set()
    failures = " ".join(x.notes.get("failure", "") for x in run.watch.batches[0])
    assert all(failures.count(word) == 1 for word in ("timed out", "SystemExit", "KeyError"))
    counts = [run.metrics[x] for x in ("reward/unscored", "episodes/failed", "episodes/crashed")]
    assert counts == [1, 3, 2] and not capsys.readouterr().out


def test_an_environment_may_call_the_model_between_turns(train):
    model = tiny.model()

    class SelfPlay:
        def reset(self):
            pass

        def step(self, action):
            return "?", model(torch.tensor([[8, 9]])).logits.max().item() + len(action), False

    assert (
        train(model=model, env=SelfPlay, reward=None, max_turns=2).metrics["reward/unscored"] == 0
    )


def test_the_setting_needs_an_environment(train):
    with pytest.raises(UsageError, match="lock_step would be ignored"):
        train(lock_step=False)
