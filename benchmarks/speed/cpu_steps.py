"""Time afterword beside TRL's GRPOTrainer on the CPU, as docs/explanation/performance.md says.

Each measurement replaces its entry in results/speed.json, which the tables and the chart are
made from. With --against, the steps are timed beside another commit of afterword instead.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path

import torch

from afterword.model.backends.choose import choose_precision
from benchmarks.common import RESULTS
from benchmarks.speed import arithmetic, tables
from benchmarks.speed.child import Child, Failed, once
from benchmarks.speed.workloads import SHAPES

PARTS = ("steps", "race", "logits", "bf16")
PRECISIONS = ("fp32", "bf16", "auto")
STORE = RESULTS / "speed.json"
START_UP = 30  # seconds, at most, for TRL to reach its first step


def stored():
    return json.loads(STORE.read_text()) if STORE.exists() else {}


def store(key, result):
    print(key, json.dumps(result), flush=True)
    machine = {"processor": torch.cpu.get_capabilities().get("cpu_name")}
    machine["threads"] = torch.get_num_threads()
    STORE.write_text(json.dumps(stored() | {key: result | machine}, indent=1) + "\n")


def tuned_peer(task):
    """The micro-batch decides the time to train, and the way of batching the time to sample."""
    _, prompts, samples, *_ = SHAPES[task["workload"]]
    trials = []

    def attempt(micro_batch, continuous=False, limit=None):
        settings = {"micro_batch": micro_batch, "continuous": continuous}
        try:
            trials.append(settings | once("peer.steps", limit, **task, **settings))
        except Failed as error:
            trials.append(settings | {"failed": str(error).splitlines()[-1]})
            print(error)
        print("  TRL", trials[-1], flush=True)

    def best(cost):
        return min((trial for trial in trials if "failed" not in trial), key=cost)

    def quickest():
        return best(lambda x: (x["seconds"] - x["sampling"]) / x["tokens"])

    untried = [4, 8]
    while untried:  # until both neighbours of the quickest have been tried
        for size in untried:
            attempt(size)
        size, tried = quickest()["micro_batch"], [trial["micro_batch"] for trial in trials]
        untried = [
            n for n in (size // 2, size * 2) if 0 < n <= prompts * samples and n not in tried
        ]
    attempt(size, continuous=True, limit=quickest()["seconds"] + START_UP)
    continuous = best(lambda x: x["sampling"] / x["tokens"])["continuous"]
    return {"micro_batch": size, "continuous": continuous}, trials


def time_steps(task, steps, earlier):
    settings, trials = (earlier["peer"], earlier["trials"]) if earlier else tuned_peer(task)
    result = {"peer": settings, "trials": trials, "afterword": [], "trl": [], "rates": []}
    with Child("ours.steps", **task) as ours, Child("peer.steps", **task, **settings) as peer:
        for _ in range(steps):
            result["afterword"].append(ours.next())
            result["rates"].append(arithmetic.best_rate(task["precision"]))
            result["trl"].append(peer.next())
    return result | {"built_in": not task["folder"]}


def time_against(task, steps, folder):
    """Time the same steps here and in another checkout, by turns."""
    describe = ["git", "-C", folder, "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(describe, capture_output=True, text=True, check=True).stdout.strip()
    result = {"commit": commit, "afterword": [], "other": []}
    source = folder.resolve() / "src"
    with Child("ours.steps", **task) as ours, Child("ours.steps", source, **task) as other:
        for _ in range(steps):
            result["afterword"].append(ours.next())
            result["other"].append(other.next())
    return result | {"built_in": not task["folder"]}


def race(precision):
    peer = stored()[f"steps/reviews/{precision}"]["peer"]
    sides = {
        "afterword": ("ours", {}),
        "TRL": ("peer", peer),
        "TRL with position ids": ("peer", peer | {"positions": True}),
    }
    result = {side: [] for side in sides}
    for seed in range(3):
        for side, (function, settings) in sides.items():
            began = time.perf_counter()
            with Child(f"{function}.race", seed=seed, precision=precision, **settings) as child:
                run = child.next()
                run["seconds"] = time.perf_counter() - began - run["judging"]
            result[side].append(run)
    return result


def checkout(text):
    if not Path(text, "src", "afterword").is_dir():  # or this version would be timed twice
        raise argparse.ArgumentTypeError(f"{text} has no src/afterword")
    return Path(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="with a workloads.py, in place of the built-in")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--parts", nargs="*", default=PARTS, choices=PARTS)
    which.add_argument("--against", type=checkout, help="another commit's checkout, in TRL's place")
    parser.add_argument("--workloads", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "auto"], choices=PRECISIONS)
    parser.add_argument("--steps", type=int, default=4, help="the first is warm-up")
    parser.add_argument("--keep-tuning", action="store_true", help="TRL's, from the stored results")
    given = parser.parse_args()
    chosen = (choose_precision(name, torch.device("cpu")) for name in given.precisions)
    given.precisions = list(dict.fromkeys(chosen))
    folder = given.folder and str(given.folder.resolve())
    given.parts = ["steps"] if given.against else given.parts
    if "words" in given.workloads and {"steps", "bf16"} & set(given.parts):
        once("ours.warm_start", folder=folder)
    for precision in given.precisions if "steps" in given.parts else ():
        for name in given.workloads:
            task = {"workload": name, "folder": folder, "precision": precision}
            if given.against:
                result = time_against(task, given.steps, given.against)
                store(f"against/{name}/{precision}", result)
                continue
            key = f"steps/{name}/{precision}"
            earlier = stored().get(key) or stored().get(f"steps/{name}/fp32")
            store(key, time_steps(task, given.steps, given.keep_tuning and earlier))
    if "race" in given.parts:
        store("race", {"runs": race(given.precisions[-1]), "precision": given.precisions[-1]})
    if "logits" in given.parts:
        store("logits", {"runs": [once("ours.large_vocabulary", length=n) for n in (128, 1280)]})
    if "bf16" in given.parts:
        task = {"folder": folder, "precision": "bf16"}
        gaps = {name: once("ours.steps", workload=name, **task)["gap"] for name in given.workloads}
        demos = {
            each: [once("ours.demo", precision=each, seed=seed)["rewards"] for seed in range(3)]
            for each in ("fp32", "bf16")
        }
        store("bf16", {"gaps": gaps, "demo": demos})
    tables.show(stored())


if __name__ == "__main__":
    main()
