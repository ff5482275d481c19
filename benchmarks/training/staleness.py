"""Train at several lags, with and without score centring, and score held-out prompts.

    python -m benchmarks.training.staleness [reviews|echo]

Runs with a lag train on 1.5 times as many samples. Those that are already in
results/staleness.jsonl are not repeated, so the same command continues the experiment.
"""

import argparse
import itertools
import random
import sys
from collections import defaultdict
from statistics import fmean

import tiny

import afterword
from benchmarks.common import REVIEWS, record, recorded, train

SEEDS = (0, 1, 2)
VARIANTS = {  # in rounds, each for all seeds
    "reviews": [
        [(0, "none"), (4, "centring"), (1, "centring")],
        [(4, "none")],
        [(12, "none"), (12, "centring")],
        [(1, "none")],
    ],
    "echo": [[(0, "none"), *itertools.product((1, 4, 16), ("centring", "none"))]],
}


def reviews():
    """The demo's model, prompts and reward, with short completions, small steps and LoRA."""
    shared = {"reward": REVIEWS["reward"], "max_new_tokens": 8}
    training = {"model": REVIEWS["model"], "data": REVIEWS["data"], "lora_rank": 8, "lr": 1e-3}
    training |= {"steps": 24, "prompts_per_step": 4, "group_size": 4}
    return shared | training, shared | {"data": REVIEWS["eval_data"], "samples": 4}


def echoes(prompts, completions):
    return [text.count(prompt[-1]) / 4 for prompt, text in zip(prompts, completions, strict=True)]


def echo():
    """A tiny random model learns to repeat its prompt's last letter."""
    prompts = list(map("".join, itertools.product("abcd", repeat=4)))
    random.Random(0).shuffle(prompts)
    shared = {"reward": echoes, "max_new_tokens": 4, "tokenizer": tiny.tokenizer()}
    training = {"model": tiny.model(initializer_range=0.02), "data": prompts[64:], "lr": 3e-3}
    training |= {"steps": 100, "prompts_per_step": 8, "group_size": 8}
    return shared | training, shared | {"data": prompts[:64], "samples": 8}


class Log(afterword.Callback):
    def __init__(self):
        self.series = defaultdict(list)

    def on_step(self, run, metrics):
        for name in ("reward/mean", "lag/mean", "lag/gap", "lag/untrusted"):
            self.series[name].append(round(metrics.get(name) or 0, 3))
        print(run.step, *(x[-1] for x in self.series.values()), file=sys.stderr)


def run_one(task, lag, off_policy, seed):
    training, held_out = {"reviews": reviews, "echo": echo}[task]()
    steps, log = training["steps"] * (3 if lag else 2) // 2, Log()
    own = {"steps": steps, "max_lag": lag, "off_policy": off_policy, "seed": seed}
    model = train(**training | own, callbacks=[log]).model
    tokenizer = {"tokenizer": training.get("tokenizer", training["model"])}
    reward = afterword.evaluate(model=model, **held_out | tokenizer, seed=seed)["reward/mean"]
    record("staleness", {"task": task, **own, "held_out": reward, **log.series})


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("task", nargs="?", choices=VARIANTS, default="reviews")
    task = parser.parse_args().task

    def runs(lag, off_policy):
        wanted = {"task": task, "max_lag": lag, "off_policy": off_policy}
        return {x["seed"]: x for x in recorded("staleness") if wanted.items() <= x.items()}

    for variants in VARIANTS[task]:
        for seed, variant in itertools.product(SEEDS, variants):
            if seed not in runs(*variant):
                run_one(task, *variant, seed)
    for variant in sorted(itertools.chain(*VARIANTS[task])):
        rewards = [x["held_out"] for x in runs(*variant).values()]
        lag = fmean(lag for x in runs(*variant).values() for lag in x["lag/mean"])
        each = ", ".join(f"{reward:.2f}" for reward in rewards)
        print(*variant, f"lag/mean {lag:.2f}, held out {fmean(rewards):.3f} ({each})")


if __name__ == "__main__":
    main()
