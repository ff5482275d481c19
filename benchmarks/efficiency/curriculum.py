"""Draw a prompt less often while its groups tie, against uniform drawing and `resample_tied`.

Every sample counts, also one that is discarded. A run's figure is the samples at which its held-out
reward crosses the goal, interpolated between evaluations. No recorded run is made again.
"""

import argparse
import logging
from collections import Counter
from statistics import fmean
from unittest import mock

import torch

import afterword
from afterword.rollouts.summary import by_group, is_tied
from afterword.rollouts.task_order import TaskOrder
from benchmarks.common import record, recorded, train
from benchmarks.efficiency import pools

GOAL, MOST_STEPS = 0.75, 96
RESTS = (3, 7, 15)  # the passes that a prompt sits out, after one tie, two in a row, and more
ARMS = {"uniform": {}, "resample": {"resample_tied": 3}, "curriculum": {}}


class Curriculum(afterword.Callback):
    """Keeps each row's ties, and makes an order that passes over the rows that rest."""

    def __init__(self):
        self.ties, self.rests = Counter(), Counter()

    def on_batch(self, run, trajectories):
        for group in by_group(trajectories):
            row = group[0].row
            self.ties[row] = self.ties[row] + 1 if is_tied(group) else 0
            self.rests[row] = (0, *RESTS)[min(self.ties[row], len(RESTS))]

    def reserve(self, order, tasks):
        positions = []
        while len(positions) < len(tasks):
            (position,) = UNIFORM(order, [0])
            row = order._picks([0], [position])[0].prompt.index
            if self.rests[row]:
                self.rests[row] -= 1
            else:
                positions.append(position)
        return positions


UNIFORM = TaskOrder._reserve


class Count(afterword.Callback):
    """Counts samples, and stops the run at the goal."""

    def __init__(self):
        self.samples, self.points = 0, []

    def on_batch(self, run, trajectories):
        groups = run.settings["prompts_per_step"] + run.batch_metrics.get("groups/resampled", 0)
        self.samples += groups * run.settings["group_size"]

    def on_evaluation(self, run, metrics, trajectories):
        self.points.append((self.samples, metrics["reward/mean"]))
        if metrics["reward/mean"] >= GOAL:
            run.stop()

    def at_goal(self):
        (earlier, below), (later, above) = self.points[-2:]
        if above < GOAL:
            return None
        return round(earlier + (later - earlier) * (GOAL - below) / (above - below))


def experiment(pool, arm, seed):
    count, curriculum = Count(), Curriculum()
    given = pools.settings(pool, seed) | ARMS[arm] | {"steps": MOST_STEPS, "eval_every": 4}
    reserve = UNIFORM if arm != "curriculum" else lambda *x: curriculum.reserve(*x)
    with mock.patch.object(TaskOrder, "_reserve", reserve):
        run = train(**given, callbacks=[count, curriculum])
    return {"samples": count.at_goal(), "steps": run.step}


def result(case):
    for earlier in recorded("curriculum"):
        if case.items() <= earlier.items():
            return earlier
    line = case | experiment(**case)
    record("curriculum", line)
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pools", nargs="+", default=list(pools.POOLS), choices=pools.POOLS)
    parser.add_argument("--seeds", type=int, default=5, help="How many, from 0.")
    given = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # the doctor's, of ties
    for pool in given.pools:
        runs = [
            {arm: result({"pool": pool, "arm": arm, "seed": seed})["samples"] for arm in ARMS}
            for seed in range(given.seeds)
        ]
        for arm in ARMS:
            samples = [x[arm] for x in runs]
            print(pool, arm, samples, "" if None in samples else f"mean {fmean(samples):.0f}")


if __name__ == "__main__":
    main()
