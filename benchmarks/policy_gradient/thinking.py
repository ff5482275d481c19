"""Does a KL weight of 0 free the thinking and leave the answer anchored?

distilgpt2 is first taught the format on its own text, then trained on the reviews task.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import fmean

import afterword
from afterword.chat.thinking import Thinking
from benchmarks.common import REVIEWS, record, train


class Series(afterword.Callback):
    def __init__(self):
        self.metrics, self.seconds = [], []

    def on_start(self, run):
        self.thinking = Thinking(run.tokenizer)

    def on_batch(self, run, trajectories):
        """The same work as training does for the weights, timed alone."""
        began = time.perf_counter()
        for row in trajectories:
            self.thinking.episode_marks(row)
        self.seconds.append(time.perf_counter() - began)

    def on_step(self, run, metrics):
        self.metrics.append(metrics)


def warm_start(folder):
    sampling = {"samples": 5, "max_new_tokens": 12, "top_k": 50}
    samples = []
    for line in afterword.generate(model=REVIEWS["model"], data=REVIEWS["data"], **sampling):
        if len(words := line["completion"].split()) >= 6:
            thought, answer = " ".join(words[:4]), " ".join(words[4:8])
            samples.append((line["prompt"], f"<think> {thought}</think> {answer}"))
    afterword.train(
        algorithm="sft",
        model=REVIEWS["model"],
        samples=samples,
        out=folder,
        steps=40,
        prompts_per_step=12,
        lr=2e-4,
        lr_schedule="linear",
        checkpoint_every=0,
        quiet=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    seeds = parser.parse_args().seeds
    with tempfile.TemporaryDirectory() as scratch:
        warm_start(start := Path(scratch, "start"))
        for seed in seeds:
            for weight in (1, 0):
                series = Series()
                settings = {
                    "model": start,
                    "steps": 20,
                    "prompts_per_step": 2,
                    "max_new_tokens": 24,
                    "lr": 4e-5,
                    "kl_coef": 0.5,
                    "think_kl_weight": weight,
                    "eval_samples": 2,
                    "reward": [REVIEWS["reward"], "regex:^<think>.+</think>.+"],
                }
                run = train(**REVIEWS | settings, seed=seed, callbacks=[series])
                names = ["think/kl_inside", "think/kl_outside", "think/tokens", "think/unclosed"]
                result = {name: fmean(m[name] for m in series.metrics[-5:]) for name in names}
                result["held-out reward"] = [e["reward/mean"] for e in run.evaluations]
                result["share of step"] = sum(series.seconds) / sum(
                    m["time/step"] for m in series.metrics
                )
                record("thinking", {"weight": weight, "seed": seed, **result})


if __name__ == "__main__":
    main()
