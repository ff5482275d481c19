"""SVAMP from 64 expressions and otherwise only answers, with no setting but the task's own.

An arm is SIZE:KIND[:SEED]. `default` makes one pass, `twice` two and `long` six. The other kinds
are controls: the warm start alone, `dapo`, LoRA, shuffled rewards, and supervised training on every
expression.
"""

import random
import runpy
import sys
from functools import partial
from statistics import fmean

import torch

from afterword.doctor.findings import all_findings
from afterword.doctor.history import read_history
from benchmarks.common import FIGURES, recorded
from benchmarks.word_problems.task import (
    EXAMPLE,
    MODELS,
    PROMPTING,
    SCORING,
    metrics_of,
    once,
    right_value,
    task_and_arms,
)

ARMS = [f"135M:{kind}:{seed}" for kind in ("default", "dapo") for seed in range(3)]
ARMS += ["135M:warm", "135M:lora", "135M:shuffled", "135M:supervised", "135M:twice", "135M:long:2"]
ARMS += ["360M:default", "360M:warm"]
WINDOW = 20  # steps, in a point of a curve


def shuffled(completions_without_thinking, answer, trainer_state, log_metric):
    """Deal the batch's true rewards out at random."""
    rewards = right_value(completions_without_thinking, answer)
    log_metric("true", fmean(rewards))
    random.Random(trainer_state.global_step).shuffle(rewards)
    return rewards


def trained(task, size, kind, seed):
    name, warm = f"{size}-{kind}-{seed}", task.warm_start(size)
    if kind == "warm":
        return warm
    if kind == "supervised":
        sys.path.insert(0, str(EXAMPLE))
        maker = runpy.run_path(str(EXAMPLE / "make_data.py"))
        rows = maker["read"](task.source)[0][: -maker["HELD_OUT"]]
        data = [{"prompt": x["question"], "completion": x["expression"]} for x in rows]
        own = {"algorithm": "sft", "epochs": 1, "data": data, "seed": seed} | PROMPTING
        return task.train(name, model=MODELS[size], **own)
    own = SCORING | {"data": task.file("train"), "epochs": 1, "seed": seed}
    own |= {
        "default": {},
        "twice": {"epochs": 2},
        "long": {"epochs": 6},
        "lora": {"lora_rank": 16},
        "dapo": {"algorithm": "dapo"},
        "shuffled": {"reward": shuffled, "epochs": 0.25},
    }[kind]
    return task.train(name, model=warm, **own)


def experiment(task, size, kind, seed):
    run = trained(task, size, kind, seed)
    lines = metrics_of(run)
    result = {split: task.score(run, split) for split in ("held_out", "test")}
    result |= {"steps": len(lines), "threads": torch.get_num_threads()}
    result["minutes"] = round(sum(line["time/step"] for line in lines) / 60, 1)
    if kind not in ("warm", "supervised"):
        windows = [lines[start : start + WINDOW] for start in range(0, len(lines), WINDOW)]
        for name in ("reward/mean", "entropy", "groups/failed", "lr"):
            result[name] = [float(f"{fmean(x[name] for x in part):.3g}") for part in windows]
        result["findings"] = [(x.kind, x.step, x.until) for x in all_findings(read_history(run))]
    return result


def draw():
    """Draw the training reward. No prompt comes twice, so each is held out until it is scored."""
    from matplotlib import pyplot

    labels = {
        ("360M", "default"): "360M, defaults",
        ("135M", "default"): "135M, defaults",
        ("135M", "dapo"): "135M, dapo",
        ("135M", "shuffled"): "135M, shuffled rewards",
    }
    figure, axes = pyplot.subplots(figsize=(6.4, 3.4), layout="constrained")
    for result in recorded("word_problems"):
        size, kind, seed = (result["case"].get(name) for name in ("size", "kind", "seed"))
        if (arm := (size, kind)) in labels:
            whole = result["steps"] // WINDOW  # the few steps that are left over are noisy
            shares = [100 * x for x in result["reward/mean"][:whole]]
            steps = [WINDOW * (place + 0.5) for place in range(len(shares))]
            colour, label = f"C{list(labels).index(arm)}", None if seed else labels[arm]
            axes.plot(steps, shares, color=colour, label=label)
    axes.set(xlabel="Step", ylabel="Right samples, on new problems (%)", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2)
    figure.savefig(FIGURES / "word_problems.png", dpi=130)


def main():
    task, arms = task_and_arms(__doc__, ARMS)
    for size, kind, seed in arms:
        case = {"size": size, "kind": kind, "seed": seed}
        once(case, partial(experiment, task, **case))
    draw()


if __name__ == "__main__":
    main()
