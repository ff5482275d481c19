"""What `--reward-workers 2` gains on a slow checker, and how soon it ends one that hangs.

The slow checker takes 0.2 s of processor time a completion. Each hanging one scores two steps and
hangs in the third, under a limit of 1 s; the time runs from the hang to the command's exit.
Run it on an idle machine with at least two cores. It exits with 1 if a target is missed.
Arguments go to the hanging runs: `--lora-rank 8` makes their checkpoint small, and not 1 GB.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.common import record

MODEL, LIMIT, LEAST_SPEEDUP, GRACE = "distilbert/distilgpt2", 1, 1.7, 5
HANGS = ["backtracking", "huge_power", "thread_pool", "bare_except"]
CHECKERS = r"""
import re, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

def slow(completions):
    end = time.thread_time() + 0.2 * len(completions)
    while time.thread_time() < end:
        pass
    return [len(text) for text in completions]

def in_third_step(hang):
    def reward(completions, trainer_state):
        if trainer_state.global_step == 2:
            Path("began").touch()
            hang()
        return [len(text) for text in completions]
    reward.__name__ = hang.__name__
    return reward

@in_third_step
def backtracking():
    re.match(r"(a+)+$", "a" * 64 + "b")

@in_third_step
def huge_power():
    eval("9**9**9")

@in_third_step
def thread_pool():
    with ThreadPoolExecutor() as pool:
        pool.submit(time.sleep, 10**6).result()

@in_third_step
def bare_except():
    while True:
        try:
            time.sleep(10**6)
        except:
            pass
"""


def train(folder, reward, *flags):
    (folder / "checkers.py").write_text(CHECKERS)
    (folder / "prompts.txt").write_text("The cat\nA dog\nOne day\nIt was\n")
    command = f"""-m afterword train --model {MODEL} --data prompts.txt --out run --steps 3
        --reward checkers.py:{reward} --prompts-per-step 4 --group-size 4 --max-new-tokens 4
        --trackers none --no-report --quiet"""
    arguments = [sys.executable, *command.split(), *map(str, flags)]
    return subprocess.run(arguments, cwd=folder, stderr=subprocess.PIPE, text=True, timeout=600)


def seconds_to_score(folder, workers):
    result = train(folder, "slow", "--reward-workers", workers)
    if result.returncode:
        sys.exit(result.stderr)
    lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
    return median(json.loads(line)["time/reward"] for line in lines)


def hang(folder, name):
    result = train(folder, name, "--reward-workers", 2, "--reward-timeout", LIMIT, *sys.argv[1:])
    if f"{name} timed out" not in " ".join(result.stderr.split()):
        sys.exit(result.stderr)
    seconds = time.time() - (folder / "began").stat().st_mtime
    started = [x for x in psutil.process_iter(["cwd"]) if x.info["cwd"] == str(folder.resolve())]
    return {
        "seconds": seconds,
        "saved": (folder / "run" / "checkpoints" / "step-000002").is_dir(),
        "processes_left": len(psutil.wait_procs(started, timeout=1)[1]),
    }


def in_new_folder(function, argument):
    with tempfile.TemporaryDirectory() as folder:
        return function(Path(folder), argument)


if __name__ == "__main__":
    alone, shared = (in_new_folder(seconds_to_score, workers) for workers in (0, 2))
    hangs = {name: in_new_folder(hang, name) for name in HANGS}
    speedup = alone / shared
    scoring = {"alone": alone, "workers": shared, "speedup": speedup}
    record("reward_workers", {"flags": sys.argv[1:]} | scoring | hangs)
    ended = all(
        x["seconds"] <= LIMIT + GRACE and x["saved"] and not x["processes_left"]
        for x in hangs.values()
    )
    sys.exit(0 if speedup >= LEAST_SPEEDUP and ended else 1)
