"""ILQL on 800 scored sentences, with true, reversed and shuffled scores.

Each FILE has a sentence, a tab and 0 or 1 on each line, as Kotzias et al.'s yelp_labelled.txt and
imdb_labelled.txt do. A classifier that training never sees rates the guided text.
"""

import argparse
import random
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch

import afterword
from afterword.doctor.findings import findings
from afterword.doctor.history import read_history
from afterword.model.paths import Scores
from afterword.model.policy import Policy
from benchmarks.common import REVIEWS, record

ROWS = 800
SCORES = {
    "true": lambda scores, _: scores,
    "reversed": lambda scores, _: [1 - score for score in scores],
    "shuffled": lambda scores, seed: random.Random(seed).sample(scores, len(scores)),
}
TEST = {"data": REVIEWS["eval_data"], "reward": REVIEWS["reward"], "max_new_tokens": 16}
SHOWN = ("guidance", "reward/mean", "reward/interval", "repetition", "length/mean")


def reading_each_row_once():
    """Let all runs share the states of a frozen model, which are nearly all of their cost."""
    forward, known = Policy.forward, {}

    def remembered(policy, trajectories, entropy=False):
        if new := [x for x in trajectories if x.rows not in known]:
            lengths = [len(x.action_ids) for x in new]
            parts = (part.split(lengths) for part in forward(policy, new, entropy))
            known.update(zip((x.rows for x in new), zip(*parts, strict=True), strict=True))
        return Scores(*map(torch.cat, zip(*(known[x.rows] for x in trajectories), strict=True)))

    return mock.patch.object(Policy, "forward", remembered)


def experiment(file, kind, seed, given):
    rows = [line.rsplit("\t", 1) for line in file.read_text("utf-8").split("\n")[:ROWS]]
    data = {"samples": [text.strip() for text, _ in rows]}
    data["rewards"] = SCORES[kind]([int(score) for _, score in rows], seed)
    own = {"lr": 0 if given.frozen else None, "steps": given.steps, "seed": seed}
    unsaved = {"checkpoint_every": 0, "trackers": "none", "report": False}
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        run = afterword.train(model=REVIEWS["model"], out=folder, **data | own | unsaved)
        result = {"file": file.stem, "scores": kind, "seed": seed, "frozen": given.frozen}
        result |= {"steps": run.step, "cpu_seconds": time.process_time() - began}
        result["q/correlation"] = run.metrics["eval/q/correlation"]
        result["findings"] = [finding.kind for finding in findings(read_history(folder))]
        for guidance in given.guidance if kind != "shuffled" else ():
            rated = afterword.evaluate(
                model=folder, **TEST, samples=4, guidance=guidance, seed=seed
            )
            result.setdefault("guided", []).append({name: rated[name] for name in SHOWN})
    record("ilql_small_files", result)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--frozen", action="store_true", help="train the heads alone, with lr 0")
    parser.add_argument("--scores", nargs="+", choices=SCORES, default=list(SCORES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--guidance", nargs="+", type=float, default=[8])
    parser.add_argument("--steps", type=int)
    given = parser.parse_args()
    with reading_each_row_once() if given.frozen else nullcontext():
        for file in given.files:
            for seed in given.seeds:
                for kind in given.scores:
                    experiment(file, kind, seed, given)


if __name__ == "__main__":
    main()
