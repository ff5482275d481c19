"""KLPO with replay against `dapo` with reuse: the samples needed to reach a held-out score.

An arm is METHOD:UPDATES[:SEED], with so many updates for each batch. Both steer their own rate.
"""

from functools import partial

import afterword
from benchmarks.word_problems.task import SCORING, metrics_of, once, task_and_arms

GOAL, BATCH, EVAL_EVERY, MOST_STEPS = 0.55, 32, 8, 256
ARMS = ["klpo:4", "dapo:1", "dapo:2", "dapo:4", "dapo_ul:1"]


class FinishLine(afterword.Callback):
    def on_evaluation(self, run, metrics, trajectories):
        if metrics["reward/mean"] >= GOAL:
            run.stop()


def experiment(task, method, updates, seed):
    own = {"group_size": 4, "update_epochs": updates, "steps": MOST_STEPS}
    if method == "klpo":  # whose steps take many times as long
        own = {"group_size": 1, "updates_per_batch": updates, "steps": MOST_STEPS // 2}
    run = task.train(
        f"{method}-{updates}-{seed}",
        model=task.warm_start("135M"),
        algorithm=method,
        data=task.file("train"),
        prompts_per_step=BATCH // own["group_size"],
        eval_data=task.file("held_out"),
        eval_every=EVAL_EVERY,
        eval_temperature=0,
        callbacks=[FinishLine()],
        seed=seed,
        **SCORING | own,
    )
    return summary(metrics_of(run))


def summary(lines):
    curve = [round(x["eval/reward/mean"], 3) for x in lines if "eval/reward/mean" in x]
    steps = [x for x in lines if x["step"]]
    return {
        "samples": BATCH * len(steps) if curve[-1] >= GOAL else None,
        "seconds": round(sum(x["time/sample"] + x["time/update"] for x in steps)),
        "held_out": curve,
    }


def main():
    task, arms = task_and_arms(__doc__, ARMS)
    if not arms:
        raise SystemExit("--arms needs at least one arm.")
    for method, updates, seed in arms:
        case = {"method": method, "updates": int(updates), "seed": seed}
        once({"kind": "replay"} | case, partial(experiment, task, **case))


if __name__ == "__main__":
    main()
