"""Split your copy of the SVAMP word problems (Patel et al., 2021) into the files of this example.

SOURCE is `data/mawps-asdiv-a_svamp` in https://github.com/arkilpatel/SVAMP, or a folder with
train.jsonl and test.jsonl, whose rows have a `question`, an `expression` and an `answer`.
Only the 64 rows of examples.jsonl keep their expressions.
"""

import argparse
import csv
import json
import math
import random
import re
from pathlib import Path

from reward import value_of

EXAMPLES, HELD_OUT = 64, 300


def read(source):
    """Return the training rows, in a fixed random order, and the test rows."""
    if (source / "train.jsonl").exists():
        files = (source / f"{name}.jsonl" for name in ("train", "test"))
        return [list(map(json.loads, x.read_text("utf-8").splitlines())) for x in files]
    train, test = (list(from_csv(source / f"{name}.csv")) for name in ("train", "dev"))
    distinct = {row["question"]: row for row in train}.values()
    train = [
        x for x in distinct if math.isclose(value_of(x["expression"]), x["answer"], rel_tol=1e-3)
    ]
    random.Random(0).shuffle(train)
    return train, test


def from_csv(file):
    """The authors' files name each number, and write an expression with its operator first."""
    with file.open(encoding="utf-8", newline="") as lines:
        for row in csv.DictReader(lines):
            numbers = [x.removesuffix(".0") for x in row["Numbers"].split()]
            question, prefix = (with_numbers(row[x], numbers) for x in ("Question", "Equation"))
            yield {
                "question": re.sub(r" (?=[.,?!]( |$)|'s|n't)", "", question),
                "expression": infix(iter(prefix.split())),
                "answer": float(row["Answer"]),
            }


def with_numbers(text, numbers):
    return re.sub(r"number(\d+)", lambda match: numbers[int(match[1])], text)


def infix(tokens, is_inner=False):
    token = next(tokens)
    if token not in ("+", "-", "*", "/"):
        return token.removesuffix(".0")
    text = f"{infix(tokens, True)} {token} {infix(tokens, True)}"
    return f"({text})" if is_inner else text


def write(file, rows, **columns):
    lines = (json.dumps({name: row[key] for name, key in columns.items()}) for row in rows)
    file.write_text("\n".join(lines) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument("out", type=Path, metavar="OUT")
    given = parser.parse_args()
    train, test = read(given.source)
    given.out.mkdir(parents=True, exist_ok=True)
    write(
        given.out / "examples.jsonl", train[:EXAMPLES], prompt="question", completion="expression"
    )
    splits = {"train": train[EXAMPLES:-HELD_OUT], "held_out": train[-HELD_OUT:], "test": test}
    for name, rows in splits.items():
        write(given.out / f"{name}.jsonl", rows, prompt="question", answer="answer")


if __name__ == "__main__":
    main()
