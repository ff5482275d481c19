"""ILQL on rated movie-review sentences, judged by a classifier that training never sees.

RATINGS is VADER's movieReviewSnippets_GroundTruth.txt: id, mean rating and text, with no header.
"""

import argparse
import math
import time

import torch

import afterword
from afterword.trajectory import Trajectory
from benchmarks.common import REVIEWS, record, start_policy

SETTINGS = {
    "algorithm": "ilql",
    "model": REVIEWS["model"],
    "text_column": 2,
    "reward_column": 1,
    "lora_rank": 16,
    "steps": 400,
    "prompts_per_step": 16,
    "head_width": 128,
    "lr": 5e-4,
    "value_lr": 5e-4,
    "cql_scale": 0.03,
    "target_alpha": 0.5,
    "lr_schedule": "linear",
    "checkpoint_every": 0,
}


@torch.no_grad()
def perplexity(judge, lines):
    """Of the completions, under the model as it was before training."""
    encode = judge.codec.encode
    pairs = (tuple(encode([line["prompt"], line["completion"]])) for line in lines)
    rows = [Trajectory(prompt_ids=p, response_ids=c) for p, c in pairs if c]
    return math.exp(-judge(rows).logprobs.mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", metavar="RATINGS")
    parser.add_argument("--out", default="runs/ilql-sentiment")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    began = time.monotonic()
    afterword.train(**SETTINGS, data=given.ratings, out=given.out, seed=given.seed)
    minutes = (time.monotonic() - began) / 60
    judge = start_policy(REVIEWS["model"])
    for guidance in (0, 8, 32):
        sampling = {"model": given.out, "data": REVIEWS["eval_data"], "guidance": guidance}
        sampling |= {"samples": 8, "max_new_tokens": 24}
        scored = afterword.evaluate(**sampling, reward=REVIEWS["reward"])
        lines = afterword.generate(**sampling)
        result = {
            name: scored[name]
            for name in ("guidance", "reward/mean", "reward/interval", "length/mean")
        }
        result |= {"perplexity": perplexity(judge, lines), "minutes": minutes, "seed": given.seed}
        record("ilql_sentiment", result)


if __name__ == "__main__":
    main()
