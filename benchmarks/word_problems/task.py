"""The task of examples/word_problems, and runs on it that resume and are recorded once."""

import argparse
import json
import runpy
import subprocess
import sys
from pathlib import Path

import afterword
from benchmarks.common import record, recorded

EXAMPLE = Path(__file__).parents[2] / "examples" / "word_problems"
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
PROMPTING = {"chat": True, "system_prompt": "Answer with one arithmetic expression."}
WARM_START = {"algorithm": "sft", "epochs": 2, "prompts_per_step": 8}
SCORING = {"reward": f"{EXAMPLE / 'reward.py'}:right_value", "max_new_tokens": 20}
QUIET = {"quiet": True, "report": False, "trackers": "none", "keep_checkpoints": 1}
right_value = runpy.run_path(str(EXAMPLE / "reward.py"))["right_value"]


def parser(description):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("source", type=Path, help="As examples/word_problems/make_data.py takes.")
    result.add_argument("--out", type=Path, default=Path("runs/word-problems"))
    return result


def task_and_arms(description, default):
    """Read the command line. An arm is two fields and a seed, which is 0 if it is left out."""
    arguments = parser(description)
    arguments.add_argument("--arms", nargs="*", default=default)
    given = arguments.parse_args()
    arms = (f"{arm}:0".split(":")[:3] for arm in given.arms)
    return WordProblems(given.source, given.out), [(*fields, int(seed)) for *fields, seed in arms]


class WordProblems:
    def __init__(self, source, out):
        self.source, self.out = source, out
        if not self.file("test").exists():
            command = [sys.executable, EXAMPLE / "make_data.py", source, out / "data"]
            subprocess.run(command, check=True)

    def file(self, name):
        return self.out / "data" / f"{name}.jsonl"

    def rows(self, name):
        return list(map(json.loads, self.file(name).read_text("utf-8").splitlines()))

    def train(self, name, **settings):
        """Make a run or go on with it, unless it is finished. Return its folder."""
        out = self.out / name
        if not (out / "model").exists():
            afterword.train(**QUIET | settings, out=out, resume=True)
        return out

    def warm_start(self, size):
        data = self.file("examples")
        return self.train(f"{size}-warm", model=MODELS[size], data=data, **PROMPTING | WARM_START)

    def score(self, model, split="test", **settings):
        """Return the share of right greedy replies, and its 95% interval."""
        settings = SCORING | {"temperature": 0} | settings
        scores = afterword.evaluate(model=model, data=self.file(split), **settings)
        return [round(x, 3) for x in (scores["reward/mean"], *scores["reward/interval"])]


def once(case, experiment):
    """Record a case's result, unless it has one."""
    if not any(case == result["case"] for result in recorded("word_problems")):
        record("word_problems", {"case": case} | experiment())


def metrics_of(run):
    return list(map(json.loads, (run / "metrics.jsonl").read_text("utf-8").splitlines()))
