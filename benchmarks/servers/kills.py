"""Two trainer processes and two stand-in servers, through twenty kills of either kind."""

import tempfile
from collections import Counter
from pathlib import Path

import kills
import small_runs
import tiny

from benchmarks.common import record

KILLS, EPOCHS = 20, 16
RUNS = [{"max_lag": 2, "shard": True}, {"lora_rank": 4}]


def compared(broken, whole):
    """With no lag nothing depends on timing but rounding, so an unbroken run is an oracle."""
    ours, theirs = small_runs.weights(broken), small_runs.weights(whole)
    texts = ([x["completion"] for x in tiny.lines(y / "samples.jsonl")] for y in (broken, whole))
    return {
        "samples that differ from an unbroken run": sum(
            a != b for a, b in zip(*texts, strict=True)
        ),
        "largest gap in a weight": max(float((ours[k] - theirs[k]).abs().max()) for k in ours),
    }


if __name__ == "__main__":
    for seed, settings in enumerate(RUNS):
        with tempfile.TemporaryDirectory() as scratch:
            broken, whole = Path(scratch, "broken"), Path(scratch, "whole")
            victims = kills.run(broken, KILLS, EPOCHS, seed, **settings)
            kills.check_each_prompt_once_an_epoch(broken / "run", EPOCHS)
            result = {"settings": settings, "epochs": EPOCHS, "kills": Counter(sorted(victims))}
            if "max_lag" in settings:
                metrics = tiny.lines(broken / "run" / "metrics.jsonl")
                result["lag/max"] = max(line["lag/max"] for line in metrics)
            else:
                kills.run(whole, 0, EPOCHS, **settings)
                result |= compared(broken / "run", whole / "run")
        record("server_kills", result)
