"""Check afterword on this machine's GPU, and time it; see docs/explanation/architecture.md."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.speed import gpu_steps, gpu_wheels
from benchmarks.speed.child import Failed
from benchmarks.speed.gpu_fallbacks import unless_fallen_back

# Each part's seconds. What one leaves over goes to the next; a child may take 10 more to stop.
PARTS = {"kernels": 110, "methods": 110, "learning": 40, "sampling": 50, "step": 180, "plan": 70}
ON_REQUEST = {"profile": 400}
VERDICTS = "ok", "measured", "skipped", "failed"
OUT_OF_TIME = "this part's time ran out. --patience gives it more"


def from_child(function, deadline, log, **arguments):
    """Yield a part's results. It has a process of its own, as a CUDA error ends a process."""
    try:
        with gpu_steps.LoggedChild(function, log, **arguments) as child:
            while "name" in (result := child.next(max(0, deadline - time.monotonic()))):
                del result["peak_gib"]
                yield result
    except Failed as error:
        yield {"name": "the rest", "verdict": "failed", "reason": why(error, deadline)}


def why(failure, deadline):
    return str(failure) if time.monotonic() < deadline else OUT_OF_TIME


def timed(name, function, steps, deadline, log, **settings):
    result = {"failed": OUT_OF_TIME}
    if (left := deadline - time.monotonic()) > 0:
        result = gpu_steps.timed(function, steps, log, left, lora_rank=0, **settings)
    if "failed" in result:
        return {"name": name, "verdict": "failed", "reason": why(result["failed"], deadline)}
    del result["peak_gib"]
    messages = result.pop("fallbacks", [])
    return unless_fallen_back({"name": name, "verdict": "measured"} | result, messages)


def peers(model):
    for weights, micro_batch, continuous in gpu_steps.PEERS[: 1 if model == "tiny" else None]:
        yield {"weights": weights, "micro_batch": micro_batch, "continuous": continuous}


def step(deadline, log, model):
    """Yield our step's time, and TRL's in each of its settings. At least one of those must run."""
    yield (ours := timed("afterword", "gpu.ours", 3, deadline, log, model=model))
    seconds = []
    for settings in peers(model):
        theirs = timed("TRL", "gpu.trl", 3, deadline, log, model=model, **settings)
        seconds += [theirs["seconds"]] if "seconds" in theirs else []
        yield theirs if "seconds" in theirs else theirs | {"verdict": "skipped"}
    if not seconds:
        yield {"name": "TRL's side", "verdict": "failed", "reason": "none of its settings ran"}
    elif "seconds" in ours and model != "tiny":
        ratio = min(seconds) / ours["seconds"]
        yield {"name": "TRL's best time over ours", "verdict": "measured", "ratio": ratio, "aim": 2}


def profile(deadline, log, model):
    for side, settings in (("ours", {}), ("trl", next(peers(model)))):
        job = {"side": side, "model": model, "file": str(log.with_name(f"profile-{side}.txt"))}
        yield timed(f"a step of {side}", "gpu.profiled", 2, deadline, log, **job | settings)


def results_of(part, deadline, log, has_gpu):
    model = "qwen3-0.6b" if has_gpu else "tiny"
    if part in ("plan", "sampling", "step", "profile") and not has_gpu:
        reason = "it needs a GPU. A tiny model stands in, and its figures mean nothing"
        yield {"name": "Qwen3-0.6B", "verdict": "skipped", "reason": reason}
    if part in ("step", "profile"):
        yield from {"step": step, "profile": profile}[part](deadline, log, model)
    elif part in ("plan", "sampling"):
        yield from from_child(f"gpu_sizes.{part}", deadline, log, model=model)
    else:
        is_interpreted = part == "kernels" and not has_gpu
        with mock.patch.dict(os.environ, {"TRITON_INTERPRET": "1"} if is_interpreted else {}):
            yield from from_child(f"gpu_parts.{part}", deadline, log)


def line(result):
    figures = {name: x for name, x in result.items() if name not in ("name", "verdict", "reason")}
    shown = (
        f"{name} {x:.3g}" if isinstance(x, float) else f"{name} {x}" for name, x in figures.items()
    )
    return f"  {result['verdict']:9}{result['name']}: {result.get('reason') or ', '.join(shown)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="gpu-check", help="the folder of results")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS | ON_REQUEST)
    parser.add_argument("--patience", type=float, default=1, help="multiplies each time limit")
    parser.add_argument("--wheels", type=Path, default=gpu_wheels.FOLDER, help="by make gpu-wheels")
    given, began = parser.parse_args(), time.monotonic()
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    given.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        # In a folder of any other name, dill would pickle pyarrow whole, and TRL's dataset fail.
        packages = str(Path(folder, "site-packages"))
        if names := gpu_wheels.unpack_lacking(given.wheels, packages):
            print(f"{len(names)} packages that are lacking here come from {given.wheels}.")
        folders = filter(None, (os.environ.get("PYTHONPATH"), packages))
        os.environ["PYTHONPATH"] = os.pathsep.join(folders)
        check(given, began)


def check(given, began):
    log, results = given.out.resolve() / "log.txt", given.out / "results.json"
    log.write_text("")
    (machine,) = from_child("gpu_parts.machine", began + 120 * given.patience, log)
    if "reason" in machine:
        cure = "If a package is missing, run make gpu-wheels where there is a network"
        sys.exit(f"{machine['reason']}\nafterword does not start. {cure}, and bring .wheels here.")
    print(line(machine).partition(": ")[2], flush=True)
    report, deadline = {"machine": machine}, began
    for part in given.parts:
        print(part, flush=True)
        deadline += given.patience * (PARTS | ON_REQUEST)[part]
        report[part] = []
        for result in results_of(part, deadline, log, machine["gpu"] is not None):
            print(line(result), flush=True)
            report[part].append(result)
            report["seconds"] = round(time.monotonic() - began)
            results.write_text(json.dumps(report, indent=1) + "\n")
    verdicts = [result["verdict"] for part in given.parts for result in report[part]]
    counts = ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in VERDICTS)
    print(f"{counts}, in {report['seconds']} s. The results are in {given.out}.")
    if machine["gpu"] is None:
        print("There is no GPU here, so this shows nothing about one.")
    sys.exit("failed" in verdicts)


if __name__ == "__main__":
    main()
