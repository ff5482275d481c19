"""Time a step beside TRL's on one GPU; docs/explanation/performance.md has the method."""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

from benchmarks.speed.child import Child, Failed

# TRL's settings: its weights' type, its micro-batch, and whether it batches continuously.
PEERS = [("float32", 32, False), ("bfloat16", 32, False), ("bfloat16", 32, True)]
LIMIT = 120  # seconds for a step, start-up included


class LoggedChild(Child):
    """A child whose output, with all of its warnings, is added to a file when it ends."""

    def __init__(self, function, log, **arguments):
        super().__init__(function, **arguments)
        self.file, self.title = log, f"==> {function} {json.dumps(arguments)}\n"

    def __exit__(self, *error):
        with os.fdopen(os.dup(self.log.fileno()), errors="replace") as output:
            super().__exit__(*error)
            output.seek(0)
            with self.file.open("a") as file:
                file.write(self.title + output.read())


def timed(function, steps, log, seconds=None, **settings):
    """The median of the steps after the first. All must end within `seconds`."""
    deadline = time.monotonic() + (seconds or LIMIT * steps)
    try:
        with LoggedChild(function, log, **settings) as child:
            first, *rest = [child.next(max(0, deadline - time.monotonic())) for _ in range(steps)]
    except Failed as error:
        return settings | {"failed": str(error)}
    figures = [name for name in first if name != "fallbacks"]
    medians = {name: statistics.median(step[name] for step in rest) for name in figures}
    return settings | rest[-1] | medians | {"first_seconds": first["seconds"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen3-0.6b", choices=["qwen3-0.6b", "qwen2.5-1.5b"])
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--sides", nargs="+", default=["ours", "trl"], choices=["ours", "trl"])
    parser.add_argument("--steps", type=int, default=4, help="the first is warm-up")
    parser.add_argument("--log", type=Path, default=os.devnull, help="for both sides' output")
    given = parser.parse_args()
    job = {"model": given.model, "lora_rank": given.lora_rank}
    if "ours" in given.sides:
        print(json.dumps(timed("gpu.ours", given.steps, given.log, **job)), flush=True)
    for weights, micro_batch, continuous in PEERS if "trl" in given.sides else ():
        peer = {"weights": weights, "micro_batch": micro_batch, "continuous": continuous}
        print(json.dumps(timed("gpu.trl", given.steps, given.log, **job, **peer)), flush=True)


if __name__ == "__main__":
    main()
