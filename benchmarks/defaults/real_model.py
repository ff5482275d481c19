"""`dapo`, `sft` and `dpo` with no `--lr`, on SmolLM2-135M-Instruct, in full and under LoRA.

The task is to add two numbers and give only the result. The score is the share of right answers
to 128 held-out sums, sampled at temperature 1. The control is the untrained model.
"""

import argparse
import random
import tempfile
import time

import afterword
from benchmarks.common import record, recorded
from benchmarks.efficiency.tasks import addition

STEPS, HELD_OUT = 12, 128
QUIET = {"quiet": True, "report": False, "trackers": "none", "checkpoint_every": 0}


def training(algorithm, rows, task):
    if algorithm == "dapo":
        return task | {"data": rows, "prompts_per_step": 4, "group_size": 4}
    replies = [{"prompt": x["prompt"], "completion": str(x["answer"])} for x in rows]
    if algorithm == "dpo":
        refusal = "To calculate this, we first add the"
        replies = [
            {"prompt": x["prompt"], "chosen": x["completion"], "rejected": refusal} for x in replies
        ]
    return {"model": task["model"], "data": replies, "chat": True, "prompts_per_step": 8}


def experiment(case):
    task = {name: value for name, value in addition().items() if name != "lora_rank"}
    rows = random.Random(0).sample(task.pop("data"), 1024)
    began = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        result = {}
        if case["algorithm"]:
            settings = training(case["algorithm"], rows[HELD_OUT:], task) | case | QUIET
            run = afterword.train(**settings, out=folder, steps=STEPS)
            task["model"], result["last_lr"] = folder, float(f"{run.metrics['lr']:.2g}")
        scores = afterword.evaluate(**task, data=rows[:HELD_OUT])
    result |= {name: scores[name] for name in ("reward/mean", "reward/interval")}
    return result | {"seconds": round(time.process_time() - began)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", default=["dapo", "sft", "dpo"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[0, 8])
    given = parser.parse_args()
    cases = [{"algorithm": x, "lora_rank": rank} for rank in given.ranks for x in given.algorithms]
    for case in [{"algorithm": None}, *cases]:
        if not any(case.items() <= result.items() for result in recorded("defaults_real")):
            record("defaults_real", case | experiment(case))


if __name__ == "__main__":
    main()
