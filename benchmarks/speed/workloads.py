"""What a timed step does. A folder's `workloads.py` may stand in for the prompts and rewards."""

import json
import random
import runpy
import zlib
from pathlib import Path
from typing import NamedTuple

from afterword.demos.reviews import SETTINGS

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_START = {"algorithm": "sft", "steps": 8, "prompts_per_step": 8, "lr": 1e-4}
_PROMPTS = 64  # of a workload
_EXAMPLES = WARM_START["steps"] * WARM_START["prompts_per_step"]
_INSTRUCTION = "Answer with one arithmetic expression."


class Shape(NamedTuple):
    model: str
    prompts_per_step: int
    group_size: int
    max_new_tokens: int
    shots: int | None  # worked examples before each question; None means review openings
    lora_rank: int = 0


SHAPES = {
    "reviews": Shape(SETTINGS["model"], 4, 8, 16, None),
    "math": Shape(SMOLLM, 4, 8, 64, 0),
    "fewshot": Shape(SMOLLM, 2, 8, 32, 4),
    "ragged": Shape(SMOLLM, 2, 8, 320, 0),
    "words": Shape(SMOLLM, 8, 8, 20, 0, lora_rank=8),  # after a warm start
    "math-1.7b": Shape("HuggingFaceTB/SmolLM2-1.7B-Instruct", 2, 4, 64, 0, lora_rank=8),
}


def load(name, folder):
    """The settings of a workload, by afterword's names."""
    shape = SHAPES[name]
    settings = {key: getattr(shape, key) for key in Shape._fields[:4]}
    settings |= {"lora_rank": shape.lora_rank} if shape.lora_rank else {}
    if name == "words":
        rows = _word_problems(folder)[_EXAMPLES:]
        reward = _run(folder, "word_problems.py")["reward"] if folder else is_expression
        return settings | {"model": str(warm_run(folder) / "model"), "data": rows, "reward": reward}
    if folder:
        theirs = _run(folder, "workloads.py")
        return settings | {"data": theirs["prompts"](shape), "reward": theirs["reward"]}
    return settings | {"data": _prompts(shape.shots), "reward": checksum}


def pictures(prompts_per_step):
    """The task of `afterword demo images`, with a reward that leaves no row out of training."""
    from afterword.demos import circles, images  # which earlier commits lack

    rows = circles.rows(random.Random(0), 8 * prompts_per_step)
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    own = {"data": rows, "reward": by_place, "prompts_per_step": prompts_per_step, "group_size": 8}
    return {name: x for name, x in images.SETTINGS.items() if name != "chat"} | own


def by_place(completions, **_):
    return [place % 2 for place in range(len(completions))]


def warm_run(folder):
    """Where the run lies that `words` starts from. It is made once, and serves every side."""
    name = "words-from-folder" if folder else "words"
    return Path(__file__).parents[2] / "build" / "bench" / name


def demonstrations(folder):
    return [
        {"prompt": x["prompt"], "completion": [{"role": "assistant", "content": x["expression"]}]}
        for x in _word_problems(folder)[:_EXAMPLES]
    ]


def checksum(completions, **_):
    """It costs nothing and seldom ties, so no row can be skipped."""
    return [zlib.adler32(repr(text).encode()) % 1000 / 1000 for text in completions]


def is_expression(completions, expression, **_):
    replies = (x if isinstance(x, str) else x[-1]["content"] for x in completions)
    return [float(x.strip() == right) for x, right in zip(replies, expression, strict=True)]


def _run(folder, name):
    return runpy.run_path(str(Path(folder, name)))


def _word_problems(folder):
    """The warm start's rows, and then the workload's: a prompt, an expression and its answer."""
    count = _EXAMPLES + _PROMPTS
    if folder:
        file = _run(folder, "workloads.py")["DATA"] / "word_problems" / "train.jsonl"
        rows = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()[:count]]
    else:
        rows = [_short_problem(seed) for seed in range(count)]
    system = {"role": "system", "content": _INSTRUCTION}
    return [
        {
            "prompt": [system, {"role": "user", "content": row["question"]}],
            "expression": row["expression"],
            "answer": float(row["answer"]),
        }
        for row in rows
    ]


def _short_problem(seed):
    generator = random.Random(seed)
    few, many = sorted(generator.sample(range(2, 60), 2))
    story, sign, answer = generator.choice(
        [
            (f"{few} more arrive. How many jars does it have now?", "+", many + few),
            (f"{few} of them are sold. How many jars are left?", "-", many - few),
            (f"Each sells for ${few}. How much does the shop take?", "*", many * few),
            (f"{few} buyers share them. How many does each get?", "/", many / few),
        ]
    )
    question = f"A shop has {many} jars of honey on its shelves. {story}"
    return {"question": question, "expression": f"{many} {sign} {few}", "answer": answer}


def _prompts(shots):
    if shots is None:
        return [{"prompt": line} for line in SETTINGS["data"].read_text().splitlines()]
    examples = [message for seed in range(shots) for message in problem(1000 + seed)]
    return [{"prompt": [*examples, problem(seed)[0]]} for seed in range(_PROMPTS)]


def problem(seed):
    crates, each, broken, price = random.Random(seed).sample(range(11, 60), 4)
    jars, left = crates * each, crates * each - broken
    question = (
        f"{crates} crates arrive at a shop, with {each} jars of honey in each. On the way, "
        f"{broken} jars broke. The shop sells the others for ${price} a jar. How much does it take?"
    )
    answer = (
        f"The crates held {crates} * {each} = {jars} jars.\nOf those, {jars} - {broken} = {left} "
        f"are whole.\nThey sell for {left} * {price} = {left * price} dollars.\n#### {left * price}"
    )
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
