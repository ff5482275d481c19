"""Time steps at lags of 0 and 3, where a reward or an environment's call takes 80% of a step.

The wait is a sleep, of four times what a step of a tiny model takes without it.
"""

import time
from statistics import fmean

import tiny

import afterword
from benchmarks.common import record, train

STEPS, TURNS = 24, 2


def slow_reward(seconds):
    def reward(completions):
        time.sleep(seconds)
        return tiny.noise(completions)

    return {"reward": reward}


def slow_environment(seconds):
    class Slow:
        def reset(self):
            self.turns = 0

        def step(self, action):
            time.sleep(seconds / TURNS)
            self.turns += 1
            return "?", tiny.noise([action])[0], self.turns == TURNS

    return {"env": Slow, "lock_step": False}  # so that a step's episodes wait together at any lag


class Clock(afterword.Callback):
    """Times the steps from start to end, with all that lies between them."""

    def on_start(self, run):
        self.began, self.lines = time.perf_counter(), []

    def on_step(self, run, metrics):
        self.lines.append(metrics)
        self.per_step = (time.perf_counter() - self.began) / len(self.lines)


def timed(steps, **settings):
    model = tiny.model(hidden_size=128, intermediate_size=384, head_dim=32, num_hidden_layers=4)
    sizes = {"steps": steps, "prompts_per_step": 4, "group_size": 8, "max_new_tokens": 12}
    start = {"model": model, "tokenizer": tiny.tokenizer(), "data": tiny.PROMPTS}
    train(**start, **sizes, **settings, callbacks=[clock := Clock()])
    return clock


def main():
    timed(1, **slow_reward(0))  # loads the kernels
    for name, slow in {"reward": slow_reward, "environment": slow_environment}.items():
        work = timed(6, **slow(0)).per_step
        plain, ahead = (timed(STEPS, **slow(4 * work), max_lag=lag) for lag in (0, 3))
        result = {
            "waits for": name,
            "share waiting": fmean(x["time/wait"] / x["time/step"] for x in plain.lines),
            "seconds a step": {"lag 0": plain.per_step, "lag 3": ahead.per_step},
            "speed-up": plain.per_step / ahead.per_step,
            "lag/mean": fmean(x["lag/mean"] for x in ahead.lines),
            "lag/max": max(x["lag/max"] for x in ahead.lines),
        }
        record("overlap", result)


if __name__ == "__main__":
    main()
