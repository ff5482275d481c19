"""What a timed step does. A folder's `workloads.py` may stand in for these."""

import random
import runpy
import zlib
from pathlib import Path
from types import SimpleNamespace

from afterword.demos.reviews import SETTINGS

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {  # model, prompts, samples of each, new tokens, worked examples
    "reviews": (SETTINGS["model"], 4, 8, 16, None),
    "math": (SMOLLM, 4, 8, 64, 0),
    "fewshot": (SMOLLM, 2, 8, 32, 4),
    "ragged": (SMOLLM, 2, 8, 320, 0),
}
_FIELDS = "model", "prompts_per_step", "group_size", "max_new_tokens", "shots"


def load(name, folder):
    """The settings of a workload, by afterword's names."""
    if folder:
        theirs = SimpleNamespace(**runpy.run_path(str(Path(folder, "workloads.py"))))
        shape = theirs.WORKLOADS[name]
        data, reward = theirs.prompts(shape), theirs.reward
    else:
        shape = SimpleNamespace(**dict(zip(_FIELDS, SHAPES[name], strict=True)))
        data, reward = _prompts(shape.shots), checksum
    return {key: getattr(shape, key) for key in _FIELDS[:4]} | {"data": data, "reward": reward}


def checksum(completions, **_):
    """It costs nothing and seldom ties, so no row can be skipped."""
    return [zlib.adler32(repr(text).encode()) % 1000 / 1000 for text in completions]


def _prompts(shots):
    if shots is None:
        return [{"prompt": line} for line in SETTINGS["data"].read_text().splitlines()]
    examples = [message for seed in range(shots) for message in problem(1000 + seed)]
    return [{"prompt": [*examples, problem(seed)[0]]} for seed in range(64)]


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
