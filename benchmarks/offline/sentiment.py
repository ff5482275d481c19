"""ILQL on rated movie-review sentences, judged by a classifier that training never sees.

RATINGS is VADER's movieReviewSnippets_GroundTruth.txt: id, mean rating and text, with no header.
"""

import argparse
import json
import math
import time
from pathlib import Path

import torch

import afterword
from afterword.trajectory import Trajectory
from benchmarks.common import REVIEWS, record, start_policy

SHARED = {
    "algorithm": "ilql",
    "model": REVIEWS["model"],
    "text_column": 2,
    "reward_column": 1,
    "checkpoint_every": 0,
}
VARIANTS = {
    "embedding": {"lr": 0, "steps": 50},  # the heads alone, with their defaults
    "paper": {
        "lora_rank": 16,
        "steps": 400,
        "prompts_per_step": 16,
        "head_width": 128,
        "lr": 5e-4,
        "value_lr": 5e-4,
        "cql_scale": 0.03,
        "target_alpha": 0.5,
        "lr_schedule": "linear",
    },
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
    parser.add_argument("--variant", choices=VARIANTS, default="embedding")
    parser.add_argument("--guidance", nargs="+", type=float, default=[0, 8, 32])
    given = parser.parse_args()
    began = time.process_time()
    settings = SHARED | VARIANTS[given.variant]
    afterword.train(**settings, data=given.ratings, out=given.out, seed=given.seed)
    minutes = (time.process_time() - began) / 60
    judge = start_policy(REVIEWS["model"])
    for guidance in given.guidance:
        sampling = {"model": given.out, "data": REVIEWS["eval_data"], "guidance": guidance}
        sampling |= {"samples": 8, "max_new_tokens": 24}
        saved = Path(given.out, "guided.jsonl")
        scored = afterword.evaluate(**sampling, reward=REVIEWS["reward"], save_samples=saved)
        lines = map(json.loads, saved.read_text().splitlines())
        result = {
            name: scored[name]
            for name in ("guidance", "reward/mean", "reward/interval", "repetition", "length/mean")
        }
        result |= {"perplexity": perplexity(judge, lines), "minutes": minutes, "seed": given.seed}
        record("ilql_sentiment", {"variant": given.variant} | result)


if __name__ == "__main__":
    main()
