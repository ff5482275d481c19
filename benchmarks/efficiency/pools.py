"""Pools of prompts on a tiny model, of which some suit it, and the rest are too easy or too hard.

The task is to copy four letters. The model was taught to copy five letters of the alphabet without
fault, and five that suit it with 40% of them wrong. The other six must be answered in a cipher,
which it has never seen. A prompt has letters of one kind.
"""

import copy
import random
from itertools import product

from benchmarks.efficiency.tasks import CIPHER, LETTERS, pretrained, tokenizer

EASY, SUITED, HARD = LETTERS[:5], LETTERS[5:10], LETTERS[10:]
POOLS = {  # the rows of each kind
    "fifth": {EASY: 51, SUITED: 26, HARD: 51},
    "tenth": {EASY: 36, SUITED: 8, HARD: 36},
    "all": {SUITED: 48},
}
HELD_OUT = 96


def demonstrate(prompt, generator):
    return "".join(
        generator.choice(LETTERS) if x in SUITED and generator.random() < 0.4 else x for x in prompt
    )


def is_right(prompts, completions):
    answers = ("".join(map(CIPHER.get, x)) if x[0] in HARD else x for x in prompts)
    return [float(text == answer) for text, answer in zip(completions, answers, strict=True)]


def settings(pool, seed):
    """Return a run's model, data and reward. The held-out prompts all suit the model."""
    prompts = {x: list(map("".join, product(x, repeat=4))) for x in (EASY, SUITED, HARD)}
    for each in prompts.values():
        random.Random(seed).shuffle(each)
    return {
        "model": copy.deepcopy(pretrained(demonstrate, 4, 400)),
        "tokenizer": tokenizer(),
        "data": [x for kind, rows in POOLS[pool].items() for x in prompts[kind][:rows]],
        "eval_data": prompts[SUITED][-HELD_OUT:],
        "reward": is_right,
        "max_new_tokens": 4,
        "precision": "fp32",
        "seed": seed,
    }
