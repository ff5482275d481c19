"""A reasoning-gym generator as data and a reward. It needs `pip install reasoning-gym`.

`python task.py FOLDER` writes the questions, to train on and to hold out.
"""

import json
import re
import sys
from pathlib import Path

import reasoning_gym

OPTIONS = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}
TASK = reasoning_gym.create_dataset("chain_sum", size=2000, seed=0, **OPTIONS)


def score(completions, index):
    """Score each reply's last number. The generator wants the answer alone."""
    numbers = [re.findall(r"-?\d+", reply[-1]["content"]) or [None] for reply in completions]
    scores = [TASK.score_answer(said[-1], TASK[i]) for said, i in zip(numbers, index, strict=True)]
    return [float(x == 1) for x in scores]  # it gives part marks to a text that holds the answer


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    # A generator repeats itself, and no held-out question may be trained on.
    questions = {entry["question"]: index for index, entry in enumerate(TASK)}
    lines = [json.dumps({"prompt": x, "index": index}) + "\n" for x, index in questions.items()]
    cut = len(lines) // 4
    (folder / "test.jsonl").write_text("".join(lines[:cut]))
    (folder / "train.jsonl").write_text("".join(lines[cut:]))
