"""The most that a step would gain if the trainer took its layers' results from the sampler.

That would spare the matmuls of the trainer's forward pass, and cost two copies of each result: one
to keep it, and one to put it in the trainer's order. Both are timed within real steps.
"""

import argparse
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch

import afterword
from afterword.model.layers.linear import WorkingMatmul
from benchmarks.common import record, train
from benchmarks.speed import workloads
from benchmarks.speed.child import once
from benchmarks.speed.ours import TIMED


def measure(workload, folder, precision, steps):
    totals, forward = Counter(), WorkingMatmul.forward

    def timed_forward(*arguments):
        began = time.perf_counter()
        outputs = forward(*arguments)
        multiplied = time.perf_counter()
        torch.clone(outputs).clone()
        totals.update(matmuls=multiplied - began, copies=time.perf_counter() - multiplied)
        totals.update(bytes=outputs.nbytes)
        return outputs

    class Clock(afterword.Callback):
        def on_step(self, run, metrics):
            totals.update(step=metrics["time/step"])
            if run.step == 1:  # a warm-up
                totals.clear()

    settings = TIMED | workloads.load(workload, folder) | {"precision": precision, "steps": steps}
    with patch.object(WorkingMatmul, "forward", staticmethod(timed_forward)):
        train(**settings, callbacks=[Clock()])
    seconds = totals["step"] - totals["copies"]
    return {
        "seconds": round(seconds / (steps - 1), 2),
        "matmuls": round(totals["matmuls"] / seconds, 3),
        "copies": round(totals["copies"] / seconds, 3),
        "speed_up": round(seconds / (totals["step"] - totals["matmuls"]), 2),
        "kept_gib": round(totals["bytes"] / (steps - 1) / 2**30, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=workloads.SHAPES)
    parser.add_argument("--folder", type=Path, help="with a workloads.py, in place of the built-in")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--steps", type=int, default=3, help="the first is warm-up")
    given = parser.parse_args()
    folder = given.folder and str(given.folder.resolve())
    if "words" in given.workloads:
        once("ours.warm_start", folder=folder)
    for name in given.workloads:
        case = {"workload": name, "precision": given.precision}
        record("reuse", case | measure(name, folder, given.precision, given.steps))


if __name__ == "__main__":
    main()
