"""Time examples/own_loop.py beside the built-in loop, step by step, and score what it learnt."""

import contextlib
import runpy
import tempfile
import time
from pathlib import Path
from statistics import fmean

import afterword
from afterword.demos.reviews import SETTINGS
from benchmarks.common import record, train
from benchmarks.speed.child import Child

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_loop.py"
STEPS, TIMED = 40, 13  # the first is warm-up


class Clock(afterword.Callback):
    """Report the time from each step's end to the next, leaving out the wait for the parent."""

    def __init__(self, report):
        self.report, self.began = report, time.perf_counter()

    def on_step(self, *_):
        self.report(seconds=time.perf_counter() - self.began)
        self.began = time.perf_counter()


def built_in(report):
    settings = {name: value for name, value in SETTINGS.items() if not name.startswith("eval_")}
    train(**settings | {"algorithm": "grpo", "kl_coef": 0}, callbacks=[Clock(report)])


def example(report):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        runpy.run_path(str(EXAMPLE), {"print": Clock(report).on_step})
        task = {name: SETTINGS[name] for name in ("reward", "max_new_tokens")}
        scores = afterword.evaluate(
            model="runs/own_loop", against=SETTINGS["model"], data=SETTINGS["eval_data"], **task
        )
    report(**{x: scores[x] for x in ("reward/mean", "against/reward/mean", "difference/interval")})


def main():
    with Child("own_loop.example") as own:
        with Child("own_loop.built_in") as loop:
            pairs = [(own.next()["seconds"], loop.next()["seconds"]) for _ in range(TIMED)]
        *_, scores = (own.next() for _ in range(STEPS - TIMED + 1))
    seconds = [fmean(side) for side in zip(*pairs[1:], strict=True)]
    record("own_loop", dict(zip(("own", "built_in"), seconds, strict=True)) | scores)


if __name__ == "__main__":
    main()
