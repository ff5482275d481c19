"""The KL weight of thinking spans, on a model that names its operations before it answers.

The 64 examples teach the form. RL then has a KL term, whose weight inside the spans is 0 or 1.
"""

import re
from functools import partial
from statistics import fmean

from benchmarks.word_problems.task import (
    MODELS,
    PROMPTING,
    SCORING,
    WARM_START,
    WordProblems,
    metrics_of,
    once,
    parser,
)

OPERATIONS = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide"}
LIMIT = {"max_new_tokens": 36}
STEPS, LAST = 80, 20


def with_thought(row):
    names = (OPERATIONS[x] for x in re.findall(r" ([-+*/]) ", row["completion"]))
    return row | {"completion": f"<think>I {', then '.join(names)}.</think>{row['completion']}"}


def experiment(task, weight, seed):
    data = list(map(with_thought, task.rows("examples")))
    run = task.train("thinking-warm", model=MODELS["135M"], data=data, **PROMPTING | WARM_START)
    result = {}
    if weight is not None:
        own = {"kl_coef": 0.1, "think_kl_weight": weight, "steps": STEPS, "seed": seed}
        own |= SCORING | LIMIT | {"data": task.file("train")}
        run = task.train(f"thinking-{weight}-{seed}", model=run, **own)
        lines = metrics_of(run)[-LAST:]
        for name in ("think/kl_inside", "think/kl_outside", "think/tokens"):
            result[name] = round(fmean(x[name] for x in lines), 3)
    return result | {split: task.score(run, split, **LIMIT) for split in ("held_out", "test")}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0])
    given = arguments.parse_args()
    task = WordProblems(given.source, given.out)
    for weight, seed in [(None, 0), *((x, seed) for seed in given.seeds for x in (1, 0))]:
        case = {"kind": "thinking", "weight": weight, "seed": seed}
        once(case, partial(experiment, task, weight, seed))


if __name__ == "__main__":
    main()
