"""KLPO's two routes against dapo, at 1, 4 and 16 updates for each collected batch.

Every cell is tuned alike: of three learning rates, the one that takes seed 0 to a held-out reward
of 0.85 on the fewest samples, and at equal samples with the lowest KL. Two more seeds then repeat
that rate. Runs that are already in results/klpo_comparison.jsonl are not repeated.
"""

import argparse
import math
import time
from statistics import median

from benchmarks.common import REVIEWS, Curve, record, recorded, start_policy, train

GOAL, BATCH = 0.85, 16
RATES = {1: (4e-4, 2e-4, 1e-4), 4: (2e-4, 1e-4, 5e-5), 16: (1e-4, 5e-5, 2.5e-5)}
MOST_STEPS = {1: 16, 4: 10, 16: 6}
METHODS = ("dapo", "klpo token", "klpo sequence")


def method_settings(method, updates):
    if method == "dapo":
        return {"prompts_per_step": BATCH // 4, "group_size": 4, "update_epochs": updates}
    return {
        "algorithm": "klpo",
        "klpo_route": method.split()[1],
        "baseline": "leave_one_out",
        "klpo_beta": 0.1,
        "normalize_advantages": False,
        "correction": "stratified_safe",
        "prompts_per_step": BATCH,
        "group_size": 1,
        "updates_per_batch": updates,
    }


class Race(Curve):
    """Stops at the goal. Its seconds are the process's own, in training steps alone."""

    seconds = 0.0

    def on_evaluation(self, run, metrics, trajectories):
        if run.step and metrics["reward/mean"] >= GOAL:
            super().on_evaluation(run, metrics, trajectories)
            run.stop()
        self.began = time.process_time()

    def on_update(self, run):
        self.seconds += time.process_time() - self.began
        self.began = time.process_time()


def run(start, method, updates, lr, seed, steps):
    key = {"method": method, "updates": updates, "lr": lr, "seed": seed}
    if earlier := [line for line in recorded("klpo_comparison") if key.items() <= line.items()]:
        return earlier[0]
    race = Race(start)
    settings = {"steps": steps, "eval_every": 1, "eval_samples": 2}
    ran = train(
        **REVIEWS | settings | method_settings(method, updates) | {"lr": lr},
        seed=seed,
        callbacks=[race],
    )
    result = key | {"tried": ran.step * BATCH, "curve": [e["reward/mean"] for e in ran.evaluations]}
    if race.points:
        result |= {"samples": ran.step * BATCH, "seconds": race.seconds, "kl": race.points[0]["kl"]}
    record("klpo_comparison", result)
    return result


def rank(result):
    return result.get("samples", math.inf), result.get("kl", -result["curve"][-1])


def cell(start, method, updates):
    trials, steps = [], MOST_STEPS[updates]
    for lr in RATES[updates]:
        trials.append(run(start, method, updates, lr, 0, steps))
        steps = min(steps, trials[-1]["tried"] // BATCH)  # a slower rate cannot win after that
    best = min(trials, key=rank)
    again = [run(start, method, updates, best["lr"], s, MOST_STEPS[updates]) for s in (1, 2)]
    runs = [best, *again]
    samples = ", ".join(str(x.get("samples", f">{x['tried']}")) for x in runs)
    seconds, kl = (median(x.get(name, math.inf) for x in runs) for name in ("seconds", "kl"))
    arrival = f"{seconds:.0f} | {kl:.0f}" if seconds < math.inf else "|"
    return f"| {method} | {updates} | {best['lr']:g} | {samples} | {arrival} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, nargs="+", default=list(RATES), choices=RATES)
    start, counts = start_policy(REVIEWS["model"]), parser.parse_args().updates
    print(*[cell(start, method, n) for n in counts for method in METHODS], sep="\n")


if __name__ == "__main__":
    main()
