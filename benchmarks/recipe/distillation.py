"""Samples to 90% of the reviews recipe's gain: by RL, and by distillation from its result.

FOLDER is the recipe's --out. A classifier that takes no part in training rates the validation
prompts' samples. For a seed, the base, the teacher and each learner draw the same random numbers.
"""

import argparse
import tempfile
import time
from itertools import groupby, pairwise
from pathlib import Path
from statistics import fmean

import transformers

import afterword
from afterword.runs.folder import RunFolder
from benchmarks.common import record
from examples.reviews import recipe

SHARE, MOST_SAMPLES = 0.9, 1536
# All keep the recipe's adapter and learning rate. `rl, small batches` has distillation's batch.
LEARNERS = {
    "rl": {**recipe.RL, "eval_every": 4},
    "rl, small batches": {**recipe.RL, "prompts_per_step": 2, "group_size": 4, "eval_every": 16},
    "distill": {**recipe.LORA, **recipe.SAMPLING, "algorithm": "distill"}
    | {"prompts_per_step": 8, "group_size": 1, "eval_every": 4},
}


class Race(afterword.Callback):
    """Rates each evaluation's samples, and ends the run at the target."""

    def __init__(self, rate, teacher, samples_per_step):
        self.rate, self.teacher, self.samples_per_step = rate, teacher, samples_per_step
        self.points, self.processor_seconds = [], 0.0  # of the training steps alone

    @property
    def target(self):
        base = self.points[0][1]
        return base + SHARE * (self.teacher - base)

    def add(self, step, texts):
        self.points.append((step * self.samples_per_step, self.rate(texts)))
        return self.points[-1][1] >= self.target

    def on_evaluation(self, run, metrics, trajectories):
        if self.add(run.step, [x.prompt + x.completion for x in trajectories]):
            run.stop()
        self.began = time.process_time()

    def on_update(self, run):
        self.processor_seconds += time.process_time() - self.began
        self.began = time.process_time()

    def samples(self):
        """Interpolate between the two evaluations around the first crossing."""
        for (before, low), (after, high) in pairwise(self.points):
            if high >= self.target:
                return before + (after - before) * (self.target - low) / (high - low)
        return None


def race(name, seed, folder, rate, teacher):
    settings = LEARNERS[name]
    watch = Race(rate, teacher, settings["prompts_per_step"] * settings["group_size"])
    if (name, seed) == ("rl", 0):  # the recipe's own run, which made the teacher
        samples = RunFolder(folder / "rl").read("eval_samples")
        for step, lines in groupby(samples, lambda line: line["step"]):
            watch.add(step, [x["prompt"] + x["completion"] for x in lines])
        metrics = list(RunFolder(folder / "rl").read("metrics"))
    else:
        signal = {"reward": f"model:{folder / 'reward-model'}"}
        with tempfile.TemporaryDirectory() as out:
            afterword.train(
                model=recipe.MODEL,
                data=folder / "data" / "prompts.jsonl",
                eval_data=folder / "data" / "validation.jsonl",
                steps=MOST_SAMPLES // watch.samples_per_step,
                callbacks=[watch],
                **{"teacher": folder / "rl" / "best"} if name == "distill" else signal,
                **settings | {"out": out, "seed": seed, "checkpoint_every": 0},
                **{"quiet": True, "report": False, "trackers": "none"},
            )
            metrics = list(RunFolder(out).read("metrics"))
    totals = ("time/step", "time/teacher", "tokens/sampled", "tokens/teacher")
    return {
        **{"name": name, "seed": seed, "teacher": teacher, "target": watch.target},
        **{"samples": watch.samples(), "points": watch.points},
        "processor_seconds": watch.processor_seconds or None,
        **{total: sum(line.get(total) or 0 for line in metrics) for total in totals},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=list(LEARNERS))
    given = parser.parse_args()
    classifier = transformers.pipeline("text-classification", recipe.CLASSIFIER, top_k=None)

    def rate(texts):
        labels = (x for row in classifier(texts, batch_size=32) for x in row)
        return fmean(x["score"] for x in labels if x["label"] == "POSITIVE")

    for seed in given.seeds:
        lines = afterword.generate(
            model=given.folder / "rl" / "best",
            data=given.folder / "data" / "validation.jsonl",
            seed=seed,
            **recipe.SAMPLING,
        )
        teacher = rate([x["prompt"] + x["completion"] for x in lines])
        for name in given.learners:
            record("distillation_samples", race(name, seed, given.folder, rate, teacher))


if __name__ == "__main__":
    main()
