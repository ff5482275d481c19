"""Time a step beside TRL's on one GPU; docs/explanation/performance.md has the method."""

import argparse
import json
import statistics
import time

from benchmarks.speed.child import Child, Failed

# TRL's settings: its weights' type, its micro-batch, and whether it batches continuously.
PEERS = [("float32", 32, False), ("bfloat16", 32, False), ("bfloat16", 32, True)]
LIMIT = 120  # seconds for a step, start-up included


def timed(function, steps, seconds=None, **settings):
    """The median of the steps after the first. All must end within `seconds`."""
    deadline = time.monotonic() + (seconds or LIMIT * steps)
    try:
        with Child(function, **settings) as child:
            first, *rest = [child.next(max(0, deadline - time.monotonic())) for _ in range(steps)]
    except Failed as error:
        return settings | {"failed": str(error)}
    medians = {name: statistics.median(step[name] for step in rest) for name in first}
    return settings | medians | {"first_seconds": first["seconds"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen3-0.6b", choices=["qwen3-0.6b", "qwen2.5-1.5b"])
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--sides", nargs="+", default=["ours", "trl"], choices=["ours", "trl"])
    parser.add_argument("--steps", type=int, default=4, help="the first is warm-up")
    given = parser.parse_args()
    job = {"model": given.model, "lora_rank": given.lora_rank}
    if "ours" in given.sides:
        print(json.dumps(timed("gpu.ours", given.steps, **job)), flush=True)
    for weights, micro_batch, continuous in PEERS if "trl" in given.sides else ():
        peer = {"weights": weights, "micro_batch": micro_batch, "continuous": continuous}
        print(json.dumps(timed("gpu.trl", given.steps, **job, **peer)), flush=True)


if __name__ == "__main__":
    main()
