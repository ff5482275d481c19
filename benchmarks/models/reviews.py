"""LoRA on the reviews task, with the frozen weights in each precision."""

import argparse
import time

from afterword.demos.reviews import SETTINGS, variety
from afterword.runs.callback import Callback
from benchmarks.common import record, train

LORA = {"lora_rank": 8, "lr": 1e-3, "eval_every": 10, "precision": "bf16"}


class Variety(Callback):
    """The share of distinct word pairs at each evaluation, which falls if the model collapses."""

    def __init__(self):
        self.found = []

    def on_evaluation(self, run, metrics, trajectories):
        texts = run.tokenizer.batch_decode([row.response_ids for row in trajectories])
        self.found.append(round(variety([{"completion": text} for text in texts]), 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precisions", nargs="+", default=["bf16", "nf4", "fp32"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=20)
    given = parser.parse_args()
    for seed in given.seeds:
        for precision in given.precisions:
            pairs, start = Variety(), time.process_time()
            settings = SETTINGS | LORA | {"steps": given.steps}
            run = train(**settings, frozen_precision=precision, seed=seed, callbacks=[pairs])
            rewards = [round(x["reward/mean"], 3) for x in run.evaluations]
            result = {"precision": precision, "seed": seed, "steps": run.step, "reward": rewards}
            seconds = round(time.process_time() - start)
            record("frozen_reviews", result | {"variety": pairs.found, "cpu_seconds": seconds})


if __name__ == "__main__":
    main()
