"""Train each preset on the reviews task, and plot held-out reward against KL from the start.

Runs that are already in results/presets.jsonl are not repeated.
"""

import argparse
import random

import matplotlib.pyplot as plt

from afterword.objectives import PRESETS
from benchmarks.common import FIGURES, REVIEWS, Curve, record, recorded, start_policy, train

# Two updates a batch, so that ratios and clips have something to act on.
SETTINGS = REVIEWS | {"steps": 18, "lr": 3e-5, "minibatches": 2, "eval_every": 6, "eval_samples": 3}
CONTROL = "control: random advantages"


def random_advantages(rewards):
    return [random.gauss(0, 1) for _ in rewards]


def plot():
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    for run in recorded("presets"):
        if run["seed"] == 0:
            style = {"color": "black", "linestyle": ":"} if run["name"] == CONTROL else {}
            kls, rewards = ([point[key] for point in run["points"]] for key in ("kl", "reward"))
            axes.plot(kls, rewards, marker="o", markersize=3, label=run["name"], **style)
    axes.set(xlabel="KL from the start (nats per completion)", ylabel="held-out reward")
    figure.legend(loc="outside right center", frameon=False)
    FIGURES.mkdir(exist_ok=True)
    figure.savefig(FIGURES / "presets.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    seeds = parser.parse_args().seeds
    start = start_policy(REVIEWS["model"])
    variants = {name: {"algorithm": name} for name in PRESETS}
    variants[CONTROL] = {"advantage_function": random_advantages}
    done = {(run["name"], run["seed"]) for run in recorded("presets")}
    for seed in seeds:
        for name, variant in variants.items():
            if (name, seed) not in done:
                curve = Curve(start)
                train(**SETTINGS, **variant, seed=seed, callbacks=[curve])
                record("presets", {"name": name, "seed": seed, "points": curve.points})
    plot()


if __name__ == "__main__":
    main()
