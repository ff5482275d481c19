"""Whether RL with the reward `code` raises held-out pass@1, on short generated programming tasks.

The control is the same run with a reward that is noise. No held-out task is trained on, though
its parts are. Each run is recorded when it ends, and a recorded one is not run again.
"""

import argparse
import itertools
import random
import zlib

from benchmarks.common import record, recorded, train

KEPT = {
    "numbers": "True",
    "even numbers": "x % 2 == 0",
    "odd numbers": "x % 2 == 1",
    "positive numbers": "x > 0",
    "negative numbers": "x < 0",
    **{f"numbers greater than {n}": f"x > {n}" for n in (2, 3, 5, 7)},
    **{f"numbers less than {n}": f"x < {n}" for n in (2, 4, 6, 8)},
    **{f"multiples of {n}": f"x % {n} == 0" for n in (3, 4, 5)},
}
CHANGED = {
    "{}": "x",
    "squares of the {}": "x * x",
    "cubes of the {}": "x ** 3",
    "doubles of the {}": "2 * x",
    "absolute values of the {}": "abs(x)",
}
RESULTS = {"a list of": "list", "the sum of": "sum", "the largest of": "max", "the least of": "min"}
HELD_OUT = 64


def tasks():
    """Make every task, in a fixed order. The prompt shows none of its tests."""
    rng, rows = random.Random(0), []
    for kept, changed, result in itertools.product(KEPT, CHANGED, RESULTS):
        body = f"{RESULTS[result]}({CHANGED[changed]} for x in xs if {KEPT[kept]})"
        function, tests = eval(f"lambda xs: {body}"), []
        while len(tests) < 8:
            numbers = rng.sample(range(-12, 13), rng.randint(3, 8))
            if any(map(eval(f"lambda x: {KEPT[kept]}"), numbers)):
                tests.append(f"assert solve({numbers}) == {function(numbers)}")
        wanted = f"{result} the {changed.format(kept)} in the list xs"
        prompt = f"Write a Python function solve(xs) that returns {wanted}. Give only the code."
        rows.append({"prompt": prompt, "tests": tests, "solution": f"def solve(xs): return {body}"})
    rng.shuffle(rows)
    return rows


def noise(completion_ids, trainer_state):
    return [zlib.crc32(repr((x, trainer_state.global_step)).encode()) % 2 for x in completion_ids]


def run(arm, seed, options):
    rows, sizes = tasks(), dict(options)
    held_out = rows[: sizes.pop("held_out")]
    finished = train(
        data=rows[HELD_OUT:],
        eval_data=held_out,
        reward="code" if arm == "code" else noise,
        eval_reward="code",
        eval_every=sizes["steps"],
        code_timeout=1,
        chat=True,
        lr=1e-5,
        seed=seed,
        **sizes,
    )
    before, after = finished.evaluations[0], finished.evaluations[-1]
    return {"before": before["check/mean"], "after": after["check/mean"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--held-out", type=int, default=HELD_OUT, choices=range(1, HELD_OUT + 1))
    sizes = {"seeds": 3, "steps": 30, "prompts-per-step": 4, "group-size": 8, "eval-samples": 4}
    for name, default in (sizes | {"max-new-tokens": 80}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = vars(parser.parse_args())
    for seed, arm in itertools.product(range(options.pop("seeds")), ("code", "noise")):
        key = {"arm": arm, "seed": seed, "options": options}
        if not any(key.items() <= done.items() for done in recorded("code_learning")):
            record("code_learning", key | run(arm, seed, options))


if __name__ == "__main__":
    main()
