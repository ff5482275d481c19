"""KLPO with replay against `dapo` with reuse: the samples needed to reach a held-out score.

An arm is METHOD:UPDATES[:SEED], with so many updates for each batch. Both steer their own rate.
"""

from functools import partial

import afterword
from benchmarks.word_problems.task import SCORING, WordProblems, metrics_of, once, parser

GOAL, BATCH, EVAL_EVERY = 0.55, 32, 4
MOST_STEPS = {"klpo": 32, "dapo": 64}  # KLPO's take five times as long
ARMS = ["klpo:4", "dapo:4"]


class FinishLine(afterword.Callback):
    def on_evaluation(self, run, metrics, trajectories):
        if metrics["reward/mean"] >= GOAL:
            run.stop()


def experiment(task, method, updates, seed):
    own = {
        "klpo": {"group_size": 1, "updates_per_batch": updates},
        "dapo": {"group_size": 4, "update_epochs": updates},
    }[method]
    run = task.train(
        f"{method}-{updates}-{seed}",
        model=task.warm_start("135M"),
        algorithm=method,
        data=task.file("train"),
        prompts_per_step=BATCH // own["group_size"],
        steps=MOST_STEPS[method],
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
    arguments = parser(__doc__)
    arguments.add_argument("--arms", nargs="+", default=ARMS)
    given = arguments.parse_args()
    task = WordProblems(given.source, given.out)
    for arm in given.arms:
        method, updates, seed = f"{arm}:0".split(":")[:3]
        case = {"method": method, "updates": int(updates), "seed": int(seed)}
        once({"kind": "replay"} | case, partial(experiment, task, **case))


if __name__ == "__main__":
    main()
