"""What TRL reaches in an hour, and the defaults in an eighth of it, from one warm start.

An arm is `default:SEED`, `trl:RATE`, or `scout:RATE:STEPS`. A scout runs TRL's update in afterword,
for as many steps as TRL makes in its hour, and so compares rates in a tenth of the time.
Each arm has one thread, and its clock is that of its process.
"""

import time
from functools import partial

import torch
import transformers

import afterword
from benchmarks.speed import peer
from benchmarks.word_problems.task import (
    PROMPTING,
    SCORING,
    WordProblems,
    metrics_of,
    once,
    parser,
    right_value,
)

HOUR = 3600
TRL_SETTINGS = {"precision": "bf16", "micro_batch": 8, "continuous": False}
AS_TRL = {"algorithm": "dapo", "clip_high": 0.2}


def trl(task, rate):
    out, began, steps = task.out / f"trl-{rate}", time.process_time(), []
    start = str(task.warm_start("135M") / "model")

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, processing_class, **_):
            if time.process_time() - began >= HOUR:
                control.should_training_stop = True
                steps.append(state.global_step)
                model.save_pretrained(out)
                processing_class.save_pretrained(out)

    def reward(completions, answer, **_):
        return right_value(completions, answer)

    system = {"role": "system", "content": PROMPTING["system_prompt"]}
    data = [
        row | {"prompt": [system, {"role": "user", "content": row["prompt"]}]}
        for row in task.rows("train")
    ]
    job = SCORING | {"model": start, "data": data, "reward": reward}
    job |= {"prompts_per_step": 8, "group_size": 8}
    options = {"learning_rate": float(rate), "lr_scheduler_type": "constant", "max_steps": 10**4}
    peer.train(job, **TRL_SETTINGS, callback=Clock(), **options)
    return scores(task, out, steps[0], began, **PROMPTING)


def scout(task, rate, steps):
    return ours(task, f"scout-{rate}", AS_TRL | {"lr": float(rate), "steps": int(steps)})


def default(task, seed):
    ends = time.process_time() + HOUR / 8

    class Clock(afterword.Callback):
        def on_step(self, run, metrics):
            if time.process_time() + 3 * metrics["time/step"] > ends:  # saving takes time too
                run.stop()

    return ours(task, f"race-{seed}", {"epochs": 1, "seed": int(seed), "callbacks": [Clock()]})


def ours(task, name, settings):
    start, began = task.warm_start("135M"), time.process_time()
    run = task.train(name, model=start, data=task.file("train"), **SCORING | settings)
    return scores(task, run, len(metrics_of(run)), began)


def scores(task, model, steps, began, **prompting):
    result = {"steps": steps, "minutes": round((time.process_time() - began) / 60, 1)}
    return result | {x: task.score(model, x, **prompting) for x in ("held_out", "test")}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("arms", nargs="+", metavar="ARM")
    given = arguments.parse_args()
    torch.set_num_threads(1)
    task = WordProblems(given.source, given.out)
    for arm in given.arms:
        kind, *own = arm.split(":")
        experiment = {"default": default, "trl": trl, "scout": scout}[kind]
        once({"kind": "race", "arm": arm}, partial(experiment, task, *own))


if __name__ == "__main__":
    main()
