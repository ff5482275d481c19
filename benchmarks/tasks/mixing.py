"""Two tasks in one run of SmolLM2-135M-Instruct, against each trained alone.

One is to say whether a restaurant review is positive (yelp_labelled.txt, Kotzias et al., 2015).
The other is to say where someone is after a story (bAbI task 1, Weston et al., 2015). Every run is
scored on the held-out rows of both, and a task gets the same number of prompts whether it is mixed
or alone. A run that was stopped resumes from --out, and a recorded one is not made again.
"""

import argparse
import random
import re
from pathlib import Path

import afterword
from benchmarks.common import record, recorded
from benchmarks.memory.babi import PLACES, stories

FEELINGS = ["negative", "positive"]
ARMS = {"both": ["reviews", "stories"], "reviews": ["reviews"], "stories": ["stories"]}
SETTINGS = {"chat": True, "max_new_tokens": 12, "lora_rank": 8, "group_size": 8}
QUIET = {"quiet": True, "report": False, "trackers": "none", "keep_checkpoints": 1}
PROMPTS_PER_TASK = 4  # in a step


def names_the_answer(completions, answer, choices):
    """Pay a reply that names the right choice, and no other."""
    words = (set(re.findall(r"[a-z]+", x[0]["content"].lower())) for x in completions)
    rows = zip(words, answer, choices, strict=True)
    return [float(said & set(offered) == {right}) for said, right, offered in rows]


def review_rows(file):
    rows = []
    for line in file.read_text(encoding="utf-8").strip().split("\n"):
        text, label = line.rsplit("\t", 1)
        prompt = f"Review: {text.strip()}\nIs this review positive or negative? Say one word."
        rows.append({"prompt": prompt, "answer": FEELINGS[int(label)], "choices": FEELINGS})
    rows = list({row["prompt"]: row for row in rows}.values())  # a few come twice
    random.Random(0).shuffle(rows)
    return rows


def story_rows(folder, split):
    rows = []
    for story in stories(folder, split):
        told = []
        for turn in story:
            if "answer" in turn:
                prompt = f"{' '.join(told)}\n{turn['query'].strip()} Say one word."
                rows.append({"prompt": prompt, "answer": turn["answer"], "choices": PLACES})
            else:
                told.append(turn["query"])
    return rows


def tasks(given, trained):
    reviews = review_rows(given.reviews)
    splits = {
        "reviews": (reviews[given.held_out :], reviews),
        "stories": (story_rows(given.babi, "train"), story_rows(given.babi, "test")),
    }
    return [
        {"name": name, "eval_data": test[: given.held_out]}
        | ({"data": train} if name in trained else {"weight": 0})
        for name, (train, test) in splits.items()
    ]


def experiment(given, case):
    trained = ARMS[case["arm"]]
    run = afterword.train(
        **SETTINGS | QUIET,
        model=given.model,
        tasks=tasks(given, trained),
        reward=names_the_answer,
        prompts_per_step=PROMPTS_PER_TASK * len(trained),
        steps=given.steps,
        eval_every=given.steps,
        checkpoint_every=5,
        seed=case["seed"],
        out=given.out / f"{case['arm']}-{case['seed']}",
        resume=True,
    )
    ends = {"before": run.evaluations[0], "after": run.evaluations[-1]}
    return {
        f"{name} {when}": [line[f"tasks/{name}/reward"], line[f"tasks/{name}/reward/interval"]]
        for name in ARMS["both"]
        for when, line in ends.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reviews", type=Path, help="yelp_labelled.txt")
    parser.add_argument("babi", type=Path, help="The folder of qa1's training and test files.")
    parser.add_argument("--out", type=Path, default=Path("runs/mixing"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--arms", nargs="+", default=["both", "reviews"], choices=ARMS)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--held-out", type=int, default=200, help="Rows of each task.")
    parser.add_argument("--seeds", type=int, default=1, help="How many, from 0.")
    given = parser.parse_args()
    size = {"model": Path(given.model).name, "steps": given.steps, "held_out": given.held_out}
    for case in ({"arm": x, "seed": n} | size for n in range(given.seeds) for x in given.arms):
        if not any(case.items() <= result.items() for result in recorded("mixing")):
            record("mixing", case | experiment(given, case))


if __name__ == "__main__":
    main()
