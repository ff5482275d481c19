"""The CPU time of one supervised update as an episode grows, on the tiny model of the memory demo.

On so small a model the writes are most of the cost. A pass holds 32 turns, about as many as it
would of a real model's.
"""

import random
import time
from statistics import median

import afterword
from afterword.demos import memory as demo
from benchmarks.common import record, train


class Timer(afterword.Callback):
    def __init__(self):
        self.seconds = []

    def on_batch(self, run, trajectories):
        self.began = time.process_time()

    def on_update(self, run):
        self.seconds.append(time.process_time() - self.began)


def seconds(turns):
    generator, timer = random.Random(0), Timer()
    questions = [demo.episode(generator, 0)["interactions"][0] for _ in range(turns)]
    settings = demo.SETTINGS | {"max_batch_tokens": 128, "stages": [{"method": "supervised"}]}
    data = [{"query": "set hat red", "interactions": questions}]
    train(**demo.new_model(0), **settings, data=data, steps=3, callbacks=[timer])
    return median(timer.seconds)


if __name__ == "__main__":
    costs = {turns: seconds(turns) for turns in (32, 128, 512)}
    record("memory_update_cost", {"stage": "supervised", "CPU seconds by turns": costs})
