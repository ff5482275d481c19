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

WINDOW = 3  # batches whose mean reward must reach the goal, where a task has no eval_data
WRECKED = 2.0  # KL from the start, in nats a token. A classifier pays for such text by chance.
HEADER = "| Runs | Samples, by seed | Median | KL | Seconds |\n|---|---|---|---|---|"


def parser(description, tasks, seeds):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--tasks", nargs="+", default=tasks, choices=TASKS)
    result.add_argument("--seeds", type=int, default=seeds, help="How many, from 0.")
    return result


class Race(afterword.Callback):
    """Stops a run at the goal. Its seconds are the process's own, without evaluation."""

    def __init__(self, goal):
        self.goal, self.metrics, self.rewards, self.has_arrived = goal, [], [], False
        self.seconds = self.optimizer_seconds = 0.0
        self.window = WINDOW

    def on_start(self, run):
        self.began = time.process_time()

    def on_batch(self, run, trajectories):
        self.batch = trajectories

    def on_gradient(self, run):
        self.update_began = time.process_time()

    def on_update(self, run):
        self.updated = time.process_time()
        self.optimizer_seconds += self.updated - self.update_began

    def on_evaluation(self, run, metrics, trajectories):
        self.batch, self.window = trajectories, 1
        self.began += time.process_time() - (self.updated if run.step else self.began)

    def on_step(self, run, metrics):
        if not metrics["step"]:
            return
        self.seconds = time.process_time() - self.began
        if not self.metrics:  # in which auto calibrates
            self.first_step = [round(self.seconds, 3), round(self.optimizer_seconds, 3)]
        self.metrics.append(metrics)
        self.rewards.append(metrics.get("eval/reward/mean", metrics["reward/mean"]))
        self.reward = fmean(self.rewards[-self.window :])
        if len(self.rewards) >= self.window and self.reward >= self.goal:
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
    """Return one run's result.

    `samples` are those before the evaluation that reached the goal, or the window's middle batch.
    """
    key = {"task": name, "settings": settings, "seed": seed}
    if earlier := [line for line in recorded("efficiency") if key.items() <= line.items()]:
        return earlier[0]
    task, race = TASKS[name], Race(TASKS[name].goal)
    given = task.settings() | {"algorithm": "dapo", "group_size": 4, "seed": seed} | settings
    size, most = task.batch // given["group_size"], task.most_steps
    if settings.keys() & {"updates_per_batch", "update_epochs"}:  # a failure is dear with reuse
        most = max(most // 2, 8)
    if not (is_evaluated := "eval_data" in given):
        given["data"] = random.Random(seed).sample(given["data"], most * size)  # none comes twice
    train(**given, steps=most, prompts_per_step=size, callbacks=[race])
    steps, lrs = len(race.metrics), [line["lr"] for line in race.metrics]
    kl = kl_from_start(task, race.batch)
    is_wrecked = is_evaluated and kl / fmean(len(x.action_ids) for x in race.batch) > WRECKED
    samples = (steps if is_evaluated else steps - 1 - WINDOW // 2) * task.batch
    result = key | {
        "samples": samples if race.has_arrived and not is_wrecked else None,
        "steps": steps,
        "reward": round(race.reward, 3),
        "kl": round(kl, 2),
        "seconds": round(race.seconds, 3),
        "optimizer_seconds": round(race.optimizer_seconds, 3),
        "first_step": race.first_step,
    }
    if is_evaluated:
        result |= {"wrecked": is_wrecked, "curve": [round(x, 2) for x in race.rewards]}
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
    return median_samples(results), -median(0 if x.get("wrecked") else x["reward"] for x in results)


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
