"""Check afterword on this machine's GPU, and time it; see docs/explanation/architecture.md."""

import argparse
import importlib.util
import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

from benchmarks.speed import gpu_steps
from benchmarks.speed.child import Child, Failed

# Each part's seconds. What one leaves over goes to the next; a child may take 10 more to stop.
PARTS = {"kernels": 130, "methods": 130, "plan": 80, "sampling": 50, "step": 170}
VERDICTS = "ok", "measured", "skipped", "failed"
OUT_OF_TIME = "this part's time ran out. --patience gives it more"


def from_child(part, deadline, **arguments):
    """Yield a part's results. It has a process of its own, as a CUDA error ends a process."""
    try:
        with Child(f"gpu_parts.{part}", **arguments) as child:
            while "name" in (result := child.next(max(0, deadline - time.monotonic()))):
                del result["peak_gib"]
                yield result
    except Failed as error:
        yield {"name": "the rest", "verdict": "failed", "reason": why(error, deadline)}


def why(failure, deadline):
    return str(failure) if time.monotonic() < deadline else OUT_OF_TIME


def step(deadline, model):
    """Yield our step's time, and TRL's in each of its settings that there is time for."""

    def timed(name, function, **settings):
        result = {"failed": OUT_OF_TIME}
        if (left := deadline - time.monotonic()) > 0:
            result = gpu_steps.timed(function, 3, left, model=model, lora_rank=0, **settings)
        if "failed" in result:  # TRL's failures are not ours
            verdict = "failed" if function == "gpu.ours" else "skipped"
            return {"name": name, "verdict": verdict, "reason": why(result["failed"], deadline)}
        del result["peak_gib"]
        return {"name": name, "verdict": "measured"} | result

    yield (ours := timed("afterword", "gpu.ours"))
    if not importlib.util.find_spec("trl"):
        yield {"name": "TRL", "verdict": "skipped", "reason": "TRL is not installed"}
        return
    seconds = []
    for weights, micro_batch, continuous in gpu_steps.PEERS[: 1 if model == "tiny" else None]:
        settings = {"weights": weights, "micro_batch": micro_batch, "continuous": continuous}
        yield (theirs := timed("TRL", "gpu.trl", **settings))
        seconds += [theirs["seconds"]] if "seconds" in theirs else []
    if seconds and "seconds" in ours and model != "tiny":
        ratio = min(seconds) / ours["seconds"]
        yield {"name": "TRL's best time over ours", "verdict": "measured", "ratio": ratio, "aim": 2}


def results_of(part, deadline, has_gpu):
    model = "qwen3-0.6b" if has_gpu else "tiny"
    if part in ("plan", "sampling", "step") and not has_gpu:
        reason = "it needs a GPU. A tiny model stands in, and its figures mean nothing"
        yield {"name": "Qwen3-0.6B", "verdict": "skipped", "reason": reason}
    if part == "step":
        yield from step(deadline, model)
    elif part == "kernels" and not has_gpu:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            yield from from_child(part, deadline)
    else:
        arguments = {"model": model} if part in ("plan", "sampling") else {}
        yield from from_child(part, deadline, **arguments)


def line(result):
    figures = {name: x for name, x in result.items() if name not in ("name", "verdict", "reason")}
    shown = (
        f"{name} {x:.3g}" if isinstance(x, float) else f"{name} {x}" for name, x in figures.items()
    )
    return f"  {result['verdict']:9}{result['name']}: {result.get('reason') or ', '.join(shown)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="gpu-check.json", help="the file of results")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--patience", type=float, default=1, help="multiplies each time limit")
    given, began = parser.parse_args(), time.monotonic()
    os.environ["HF_HUB_OFFLINE"] = "1"
    (machine,) = from_child("machine", began + 120)
    if "reason" in machine:
        sys.exit(f"{machine['reason']}\nafterword does not start: pip install -e . may cure that.")
    print(line(machine).partition(": ")[2], flush=True)
    report, deadline = {"machine": machine}, began
    for part in given.parts:
        print(part, flush=True)
        deadline += given.patience * PARTS[part]
        report[part] = []
        for result in results_of(part, deadline, machine["gpu"] is not None):
            print(line(result), flush=True)
            report[part].append(result)
            report["seconds"] = round(time.monotonic() - began)
            given.out.write_text(json.dumps(report, indent=1) + "\n")
    verdicts = [result["verdict"] for part in given.parts for result in report[part]]
    counts = ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in VERDICTS)
    print(f"{counts}, in {report['seconds']} s. The results are in {given.out}.")
    if machine["gpu"] is None:
        print("There is no GPU here, so this shows nothing about one.")
    sys.exit("failed" in verdicts)


if __name__ == "__main__":
    main()
