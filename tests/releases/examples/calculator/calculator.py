"""A tool-use task: products too large to guess, and a calculator to call.

`python calculator.py FOLDER` writes the questions, to train on and to hold out.
"""

import json
import random
import re
import sys
from pathlib import Path

EXAMPLE = "Q: What is 12 times 34?\nA: <calc>12*34</calc>408. The answer is 408.\n\n"
WORDINGS = [
    "A shop has {} boxes of {} pens. How many pens is that?",
    "A hall has {} rows of {} seats. How many seats are there?",
    "A train covers {} miles a day for {} days. How far does it go?",
]


class Calculator:
    def reset(self, answer):
        self.answer = str(answer)

    def step(self, action):
        if call := re.search(r"<calc>\s*(\d{1,9})\s*\*\s*(\d{1,9})\s*</calc>", action):
            return str(int(call[1]) * int(call[2])), 0.0, False
        said = re.search(r"The answer is (\d+)", action)
        return "", float(bool(said) and said[1] == self.answer), True


if __name__ == "__main__":
    folder, generator = Path(sys.argv[1]), random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    pairs = generator.sample([(a, b) for a in range(101, 999) for b in range(11, 99)], 1100)
    for name, part in (("test", pairs[:100]), ("train", pairs[100:])):
        with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as file:
            for a, b in part:
                prompt = f"{EXAMPLE}Q: {generator.choice(WORDINGS).format(a, b)}\nA:"
                print(json.dumps({"prompt": prompt, "answer": a * b}), file=file)
