"""Count the samples that a run needs to reach its task's goal. No recorded run is made again."""

import argparse
import math
import random
import time
from statistics import fmean, median

import torch

import afterword
from afterword.model.policy import Policy
from benchmarks.common import record, recorded, start_policy, train
from benchmarks.efficiency.tasks import TASKS

WINDOW = 3  # batches whose mean reward must reach the goal
HEADER = "| Runs | Samples, by seed | Median | KL | Seconds |\n|---|---|---|---|---|"


def parser(description, tasks, seeds):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--tasks", nargs="+", default=tasks, choices=TASKS)
    result.add_argument("--seeds", type=int, default=seeds, help="How many, from 0.")
    return result


class Race(afterword.Callback):
    """Stops a run at the goal. Its seconds are the process's own."""

    def __init__(self, goal):
        self.goal, self.metrics, self.has_arrived = goal, [], False
        self.seconds = self.optimizer_seconds = 0.0

    def on_start(self, run):
        self.began = time.process_time()

    def on_batch(self, run, trajectories):
        self.batch = trajectories

    def on_gradient(self, run):
        self.update_began = time.process_time()

    def on_update(self, run):
        self.optimizer_seconds += time.process_time() - self.update_began

    def on_step(self, run, metrics):
        self.seconds = time.process_time() - self.began
        if not self.metrics:  # in which auto calibrates
            self.first_step = [round(self.seconds, 3), round(self.optimizer_seconds, 3)]
        self.metrics.append(metrics)
        latest = [line["reward/mean"] for line in self.metrics[-WINDOW:]]
        if len(latest) == WINDOW and fmean(latest) >= self.goal:
            self.has_arrived = True
            run.stop()


@torch.no_grad()
def kl_from_start(task, batch):
    """Estimate the KL from the starting model, in nats a completion."""
    settings = task.settings()
    model, tokenizer = settings["model"], settings.get("tokenizer")
    start = Policy(model, tokenizer, fast=False) if tokenizer else start_policy(model)
    own = sum(sum(x.sampler_logprobs) for x in batch)
    return (own - start(batch).logprobs.sum().item()) / len(batch)


def run(name, settings, seed):
    """Return one run's result. `samples` are those that the window's middle batch came after."""
    key = {"task": name, "settings": settings, "seed": seed}
    if earlier := [line for line in recorded("efficiency") if key.items() <= line.items()]:
        return earlier[0]
    task, race = TASKS[name], Race(TASKS[name].goal)
    given = task.settings() | {"group_size": 4, "seed": seed} | settings
    size = task.batch // given["group_size"]
    most = min(task.most_steps, len(given["data"]) // size)  # so that no prompt comes twice
    if settings.keys() & {"updates_per_batch", "update_epochs"}:  # a failure is dear with reuse
        most = min(most, max(task.most_steps // 2, 8))
    given["data"] = random.Random(seed).sample(given["data"], most * size)
    train(**given, steps=most, prompts_per_step=size, callbacks=[race])
    steps, lrs = len(race.metrics), [line["lr"] for line in race.metrics]
    result = key | {
        "samples": (steps - 1 - WINDOW // 2) * task.batch if race.has_arrived else None,
        "steps": steps,
        "reward": round(fmean(line["reward/mean"] for line in race.metrics[-WINDOW:]), 3),
        "kl": round(kl_from_start(task, race.batch), 2),
        "seconds": round(race.seconds, 3),
        "optimizer_seconds": round(race.optimizer_seconds, 3),
        "first_step": race.first_step,
    }
    if settings.get("lr") == "auto":
        result["lr"] = [float(f"{lr:.2g}") for lr in (lrs[0], median(lrs), lrs[-1])]
    record("efficiency", result)
    return result


def runs(name, settings, seeds):
    """Run each seed, but stop once so many have failed that the median must be a failure."""
    results = []
    for seed in seeds:
        results.append(run(name, settings, seed))
        if sum(x["samples"] is None for x in results) >= len(seeds) / 2:
            break
    return results


def median_samples(results):
    return median(x["samples"] or math.inf for x in results)


def rank(results):
    return median_samples(results), -median(x["reward"] for x in results)


def best_rate(name, settings, rate, seeds):
    """Search rates three times apart, from `rate`, until the best has a worse one on each side."""
    tried, best = {}, None
    while best != rate:
        best = rate
        for lr in (best, *(float(f"{best * factor:.2g}") for factor in (1 / 3, 3))):
            if not any(math.isclose(lr, other, rel_tol=0.2) for other in tried):
                tried[lr] = runs(name, settings | {"lr": lr}, seeds)
        rate = min(tried, key=lambda lr: rank(tried[lr]))
    return best, dict(sorted(tried.items()))


def row(label, results):
    """Format some runs as a line of a table: samples by seed, then medians."""
    each = ", ".join(str(x["samples"] or "-") for x in results)
    kl, seconds = (median(x[name] for x in results) for name in ("kl", "seconds"))
    return f"| {label} | {each} | {median_samples(results):g} | {kl:.1f} | {seconds:.1f} |"
