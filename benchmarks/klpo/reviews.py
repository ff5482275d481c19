"""KLPO on the reviews task with one rollout a prompt: online, and from a store alone."""

import argparse
import tempfile
from pathlib import Path

import afterword
from benchmarks.common import REVIEWS, Curve, record, start_policy, train

SAMPLING = {name: REVIEWS[name] for name in ("model", "reward", "max_new_tokens")}
SAMPLING |= {"prompts_per_step": 32, "group_size": 1}
TRAINING = {"algorithm": "klpo", "eval_data": REVIEWS["eval_data"], "eval_samples": 3, "lr": 5e-5}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    start = start_policy(REVIEWS["model"])
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as scratch:
            store, data = Path(scratch, "store"), REVIEWS["data"]
            afterword.collect(**SAMPLING, data=data, steps=10, seed=seed, out=store, quiet=True)
            runs = {
                "online": {"data": data, "steps": 40, "eval_every": 10},
                "store alone": {"rollouts": store, "steps": 20, "baseline": "leave_one_out"},
            }
            for name, settings in runs.items():
                curve = Curve(start)
                train(**SAMPLING, **TRAINING, **settings, seed=seed, callbacks=[curve])
                record("klpo_reviews", {"name": name, "seed": seed, "points": curve.points})


if __name__ == "__main__":
    main()
