"""The reviews recipe at full size, and DPO on its pairs, as they are and with the sides swapped.

RATINGS is VADER's movieReviewSnippets_GroundTruth.txt. The other parts need `recipe` to have run.
"""

import argparse
import json
import time
from pathlib import Path

import torch

import afterword
from afterword.runs.folder import RunFolder
from benchmarks.common import record
from examples.reviews import recipe

_SHOWN = ("reward/mean", "against/reward/mean", "difference", "difference/interval", "length/mean")


def run_recipe(ratings, out):
    recipe.main([str(ratings), "--out", str(out)])
    *_, reward_model = RunFolder(out / "reward-model").read("evals")
    about = {"accuracy": reward_model["accuracy"], "best": (out / "rl" / "best").resolve().name}
    return json.loads((out / "test_scores.json").read_text()), about


def run_dpo(out, name):
    swap = {"chosen_column": "rejected", "rejected_column": "chosen"} if name == "swapped" else {}
    pairs = {"data": out / "data" / "pairs.jsonl", "eval_data": out / "data" / "test_pairs.jsonl"}
    run = afterword.train(
        algorithm="dpo", model=recipe.MODEL, out=out / name, **recipe.PAIRS | pairs | swap
    )
    scores = afterword.evaluate(
        model=run.folder,
        against=recipe.MODEL,
        reward=f"model:{recipe.CLASSIFIER}",
        data=out / "data" / "test.jsonl",
        save_samples=run.folder / "test_samples.jsonl",
        **recipe.SAMPLING,
    )
    return scores, {"accuracy": run.evaluations[-1]["accuracy"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", metavar="RATINGS", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/reviews"))
    parts = ["recipe", "dpo", "swapped"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    given = parser.parse_args()
    for part in given.parts:
        wall, processor = time.monotonic(), time.process_time()
        is_recipe = part == "recipe"
        scores, about = (
            run_recipe(given.ratings, given.out) if is_recipe else run_dpo(given.out, part)
        )
        about |= {
            "wall_seconds": time.monotonic() - wall,
            "processor_seconds": time.process_time() - processor,
            "threads": torch.get_num_threads(),
        }
        record("recipe", {"part": part} | {name: scores[name] for name in _SHOWN} | about)


if __name__ == "__main__":
    main()
