"""Tiny runs: a long one's memory and pace, kills at random moments, and a launch on two nodes."""

import multiprocessing
import random
import resource
import socket
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import small_runs
import torch

import afterword
from benchmarks.common import record

KILLS, STEPS = 6, 40  # for each method
FATAL_REWARD = """
import os, pathlib
def score(completions, trainer_state):
    died = pathlib.Path("died")
    if trainer_state.global_step == 2 and os.environ["RANK"] == "1" and not died.exists():
        died.touch()
        os.kill(os.getpid(), 9)
    return [len(text) for text in completions]
"""


class Started(afterword.Callback):
    def __init__(self, event):
        self.event = event

    def on_start(self, run):
        self.event.set()


def resume(name, folder, started):
    torch.set_num_threads(1)
    small_runs.train(name, folder, steps=STEPS, resume=True, callbacks=[Started(started)])


def kills():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["afterword.methods.train", "torch.distributed.checkpoint", "peft", "methods"]
    )
    for name in small_runs.METHODS:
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
                small_runs.train(name, folder, steps=STEPS, resume=True)
            torch.testing.assert_close(
                small_runs.weights(broken), small_runs.weights(whole), atol=0, rtol=0
            )
            assert small_runs.logs(broken) == small_runs.logs(whole)
        record("resilience", {"method": name, "kills": killed, "during saves": in_saves})


class Pace(afterword.Callback):
    def __init__(self):
        self.times, self.peaks = [], []

    def on_step(self, run, metrics):
        self.times.append(time.process_time())
        self.peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10)


def long_run():
    with tempfile.TemporaryDirectory() as scratch:
        pace, tiny = Pace(), small_runs.tiny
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


def two_agents():
    """The multi-node launch, with both nodes on loopback. One worker is killed in step 3."""
    with tempfile.TemporaryDirectory() as scratch, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, tiny = probe.getsockname()[1], small_runs.tiny
        probe.close()
        tiny.model().save_pretrained(Path(scratch, "model"))
        tiny.tokenizer().save_pretrained(Path(scratch, "model"))
        Path(scratch, "prompts.txt").write_text("\n".join(tiny.PROMPTS))
        Path(scratch, "fatal.py").write_text(FATAL_REWARD)
        command = f"""-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --local-addr 127.0.0.1
            --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-id 1
            -m afterword train --model model --data prompts.txt --reward fatal.py:score --out run
            --steps 4 --max-new-tokens 5 --device cpu --shard --resume --checkpoint-every 1"""

        def launch():
            agents = [
                subprocess.Popen([sys.executable, *command.split()], cwd=scratch) for _ in "ab"
            ]
            return [agent.wait(300) for agent in agents]

        assert all(launch())
        seconds = time.time() - Path(scratch, "died").stat().st_mtime
        assert not any(launch())
        steps = [line["step"] for line in tiny.lines(Path(scratch, "run", "metrics.jsonl"))]
    record("resilience", {"agents": 2, "seconds until both had exited": seconds, "steps": steps})


if __name__ == "__main__":
    torch.set_num_threads(1)
    long_run()
    kills()
    two_agents()
