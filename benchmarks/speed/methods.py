"""Time DPO, the reward model and distillation beside TRL's trainers, on the CPU.

Both sides train all weights, on the same rows, and take their steps in turn. Prompts
are four times as long as replies. All are equally long and begin differently, so TRL pads
nothing and no two prompts share a token. TRL's micro-batch is tuned first. DPO's reference is
timed within the step on both sides, and no pair is seen twice.
"""

import argparse
import json
from statistics import median

from benchmarks.common import RESULTS
from benchmarks.speed.child import Child, once
from benchmarks.speed.workloads import SMOLLM

METHODS = ("dpo", "reward_model", "distill")
STORE = RESULTS / "speed_methods.json"


def compare(task, micro_batch, steps):
    result = {"afterword": [], "trl": []}
    with (
        Child("method_sides.ours", **task) as ours,
        Child("method_sides.peer", **task, micro_batch=micro_batch) as peer,
    ):
        for _ in range(steps):
            result["afterword"].append(ours.next())
            result["trl"].append(peer.next())
    return result


def table(results):
    lines = ["| Method | afterword | TRL | Speed-up | Peak memory | TRL's | TRL's micro-batch |"]
    for method, result in results.items():
        sides = result["afterword"], result["trl"]
        ours, theirs = (median(step["seconds"] for step in side[1:]) for side in sides)
        peaks = " | ".join(f"{side[-1]['peak_gib']:.2f} GiB" for side in sides)
        times = f"{ours:.1f} s | {theirs:.1f} s | {theirs / ours:.2f}\N{MULTIPLICATION SIGN}"
        lines.append(f"| `{method}` | {times} | {peaks} | {result['micro_batch']} |")
    return "\n".join([lines[0], "|---" * 7 + "|", *lines[1:]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--rows", type=int, default=8, help="pairs or prompts in a step")
    parser.add_argument("--reply-tokens", type=int, default=24)
    parser.add_argument("--steps", type=int, default=3, help="the first is warm-up")
    parser.add_argument("--keep-tuning", action="store_true", help="TRL's, from the stored results")
    given = parser.parse_args()
    shape = {"model": given.model, "rows": given.rows, "reply_tokens": given.reply_tokens}
    shape["precision"] = given.precision
    results = json.loads(STORE.read_text()) if STORE.exists() else {}
    if given.keep_tuning:
        trials = {method: results[f"{method}/fp32"]["trials"] for method in given.methods}
    else:
        trials = once("method_sides.tune", methods=given.methods, **shape)
    for method in given.methods:
        size = int(min(trials[method], key=trials[method].get))
        timings = compare(shape | {"method": method}, size, given.steps)
        key = f"{method}/{given.precision}"
        results[key] = shape | {"micro_batch": size, "trials": trials[method]} | timings
        print(key, json.dumps(results[key]), flush=True)
        if given.model == SMOLLM:
            STORE.write_text(json.dumps(results, indent=1) + "\n")
    print(table(results))


if __name__ == "__main__":
    main()
