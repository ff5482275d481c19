"""Memory RL on bAbI task 1 (Weston et al., 2015): a frozen distilgpt2 reads one sentence a turn.

FOLDER holds qa1_single-supporting-fact_train.txt and _test.txt. The last 20 training stories are
held out for the stages' own evaluations; the test file is read only by the final ones.
"""

import argparse
import random
import re
import time
from pathlib import Path

import afterword
from benchmarks.common import record

NAMES = ["Daniel", "John", "Mary", "Sandra"]
PLACES = ["bathroom", "bedroom", "garden", "hallway", "kitchen", "office"]
SETTINGS = {"memory": True, "reward": "exact", "max_new_tokens": 3, "checkpoint_every": 0}
SUPERVISED = {
    "model": "distilbert/distilgpt2",
    "memory_banks": 1,
    "memory_width": 64,
    "prompts_per_step": 24,
    "stages": [
        {"method": "supervised", "turns": 1, "steps": 200},
        {"method": "supervised", "steps": 300},
    ],
}
RL = {"prompts_per_step": 16, "stages": [{"steps": 60, "lr": 1e-4}]}
READINGS = [
    ("sampled", "intact", 1),
    ("greedy", "intact", 0),
    ("wiped", "wiped", 0),
]


def stories(folder, split):
    result = []
    for line in (folder / f"qa1_single-supporting-fact_{split}.txt").read_text().splitlines():
        number, rest = line.split(" ", 1)
        if number == "1":
            result.append([])
        result[-1].append(dict(zip(("query", "answer"), rest.split("\t"), strict=False)))
    return result


def renamed(story, generator):
    """180 stories are soon known by heart, so each is retold with other names and places."""
    new = {
        word: other
        for words in (NAMES, PLACES)
        for word, other in zip(words, generator.sample(words, len(words)), strict=True)
    }
    return [
        {key: re.sub(r"\w+", lambda x: new.get(x[0], x[0]), text) for key, text in turn.items()}
        for turn in story
    ]


def episodes(told):
    return [first | {"interactions": rest} for first, *rest in told]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--out", type=Path, default="runs/babi")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    generator, training = random.Random(given.seed), stories(given.folder, "train")
    data = episodes(renamed(story, generator) for story in 20 * training[:-20])
    shared = SETTINGS | {"data": data, "eval_data": episodes(training[-20:]), "seed": given.seed}
    runs = {
        "supervised": SUPERVISED,
        "rl": RL | {"model": given.out / "supervised"},
    }
    test = {"data": episodes(stories(given.folder, "test")), "reward": "exact", "max_new_tokens": 3}
    for name, own in runs.items():
        began = time.monotonic()
        afterword.train(**shared | own, out=given.out / name)
        result = {"after": name, "seed": given.seed, "minutes": (time.monotonic() - began) / 60}
        for label, control, temperature in READINGS:
            options = {"memory_control": control, "temperature": temperature}
            result[label] = afterword.evaluate(model=given.out / name, **test, **options)[
                "reward/mean"
            ]
        record("babi", result)


if __name__ == "__main__":
    main()
