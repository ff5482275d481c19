"""Kill tiny runs at random moments and resume them; then watch a long one's memory and pace."""

import multiprocessing
import random
import resource
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from common import record

import afterword

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import methods

KILLS, STEPS = 8, 60  # for each method


class Started(afterword.Callback):
    def __init__(self, event):
        self.event = event

    def on_start(self, run):
        self.event.set()


def resume(name, folder, started):
    torch.set_num_threads(1)
    methods.train(name, folder, steps=STEPS, resume=True, callbacks=[Started(started)])


def kills():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["afterword.training.train", "torch.distributed.checkpoint", "peft", "methods"]
    )
    for name in methods.METHODS:
        with tempfile.TemporaryDirectory() as scratch:
            whole, broken, killed, in_saves = Path(scratch, "whole"), Path(scratch, "broken"), 0, 0
            for _ in range(KILLS):
                process = context.Process(
                    target=resume, args=(name, broken, started := context.Event())
                )
                process.start()
                assert started.wait(120)
                time.sleep(random.uniform(0, 0.4))
                process.kill()
                process.join()
                killed += process.exitcode == -9
                in_saves += any(broken.rglob("*.partial"))
            for folder in (whole, broken):
                methods.train(name, folder, steps=STEPS, resume=True)
            torch.testing.assert_close(
                methods.weights(broken), methods.weights(whole), atol=0, rtol=0
            )
            assert methods.logs(broken) == methods.logs(whole)
        record("resilience", {"method": name, "kills": killed, "during saves": in_saves})


class Pace(afterword.Callback):
    def __init__(self):
        self.times, self.peaks = [], []

    def on_step(self, run, metrics):
        self.times.append(time.process_time())
        self.peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10)


def long_run():
    with tempfile.TemporaryDirectory() as scratch:
        pace, tiny = Pace(), methods.tiny
        afterword.train(
            model=tiny.model(),
            tokenizer=tiny.tokenizer(),
            data=tiny.PROMPTS,
            reward=tiny.noise,
            out=scratch,
            algorithm="grpo",
            steps=2000,
            prompts_per_step=2,
            max_new_tokens=4,
            quiet=True,
            callbacks=[pace],
        )
    for start in (200, 1800):
        times = pace.times[start : start + 200]
        steps = [later - earlier for earlier, later in pairwise(times)]
        result = {"median ms": 1e3 * median(steps), "mean ms": 1e3 * sum(steps) / len(steps)}
        record("resilience", {"from step": start, **result, "peak MiB": pace.peaks[start + 199]})


if __name__ == "__main__":
    torch.set_num_threads(1)
    long_run()
    kills()
