"""Runs that sample ahead, with other processes: killed at random, and with reward workers."""

import random
import signal
import time
from collections import Counter

import pytest
import tiny
import torch
import torch.distributed as dist
from forks import FORKS

import afterword

DATA = [a + b for a in "abcdef" for b in "abcdefgh"]
STEPS, KILLS = 32, 5  # two epochs


class Slow:
    def reset(self):
        self.turns = 0

    def step(self, action):
        time.sleep(random.random() * 0.05)
        self.turns += 1
        return "?", tiny.noise([action])[0], self.turns == 2


def slow(completions):
    time.sleep(random.random() * 0.1)
    return tiny.noise(completions)


class Progress(afterword.Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_step(self, run, metrics):
        self.steps.release()


def train(folder, rendezvous, rank, size, steps, settings):
    torch.set_num_threads(1)
    if size > 1:
        dist.init_process_group("gloo", rendezvous.as_uri(), rank=rank, world_size=size)
    tiny.Watch.on_gradient = lambda *_: None
    own = {"data": DATA, "reward": slow, "steps": STEPS, "group_size": 2, "max_new_tokens": 3}
    own |= {"max_lag": 3, "resume": True, "checkpoint_every": 2, "device": "cpu"}
    tiny.train(folder, **own, **settings, callbacks=[Progress(steps)])


@pytest.mark.parametrize(
    ("size", "settings"),
    [(1, {}), (2, {"env": Slow, "shard": True, "gather_for_sampling": False})],
    ids=["one process", "two sharded processes with episodes"],
)
def test_every_prompt_is_trained_on_once_an_epoch(tmp_path, size, settings):
    generator, folder = random.Random(0), tmp_path / "run"
    for attempt in range(KILLS + 1):
        steps, rendezvous = FORKS.Semaphore(0), tmp_path / f"attempt {attempt}"
        processes = [
            FORKS.Process(target=train, args=(folder, rendezvous, rank, size, steps, settings))
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        if attempt < KILLS:
            for _ in range(size * generator.randint(1, 4)):
                assert steps.acquire(timeout=180)
            time.sleep(generator.random() * 0.1)
            for process in processes:
                process.kill()
        for process in processes:
            process.join()
            assert process.exitcode == (-9 if attempt < KILLS else 0)
    lines, samples = (tiny.lines(folder / f"{name}.jsonl") for name in ("metrics", "samples"))
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    assert max(line["lag/max"] for line in lines) == 3
    for epoch in (samples[: 2 * len(DATA)], samples[2 * len(DATA) :]):
        assert Counter(sample["prompt"] for sample in epoch) == dict.fromkeys(DATA, 2)


def alarmed(completions):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    return tiny.noise(completions)


def test_workers_let_a_reward_set_alarms_and_change_no_score(tmp_path):
    settings = {"max_lag": 2, "steps": 5, "reward_weights": [1, 2]}
    plain = tiny.train(tmp_path / "plain", reward=["regex:a", tiny.noise], **settings)
    pooled = tiny.train(
        tmp_path / "pooled", reward=["regex:a", alarmed], reward_workers=2, **settings
    )
    ours, theirs = (
        [x.reward for batch in run.watch.batches for x in batch] for run in (pooled, plain)
    )
    assert ours == theirs
