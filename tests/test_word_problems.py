"""examples/word_problems, on files laid out as the authors of SVAMP lay out theirs."""

import csv
import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

EXAMPLE = Path(__file__).parent.parent / "examples" / "word_problems"
REWARD = runpy.run_path(str(EXAMPLE / "reward.py"))


def write(file, numbers):
    with file.open("w", newline="") as lines:
        table = csv.writer(lines)
        table.writerow(["Question", "Numbers", "Equation", "Answer"])
        for n in numbers:
            question = "Ann has number0 pens , and loses number1 . Twice the rest ?"
            table.writerow([question, f"{n}.0 3.0", "* - number0 number1 2.0", 2 * (n - 3)])


def test_only_the_examples_keep_their_expressions_and_no_row_is_in_two_files(tmp_path):
    write(tmp_path / "train.csv", [*range(400), 7])
    write(tmp_path / "dev.csv", [1000])
    subprocess.run([sys.executable, EXAMPLE / "make_data.py", tmp_path, tmp_path], check=True)
    names = "examples", "train", "held_out", "test"
    examples, *others = (tiny.lines(tmp_path / f"{name}.jsonl") for name in names)
    assert [len(rows) for rows in (examples, *others)] == [64, 36, 300, 1]
    assert len({row["prompt"] for rows in (examples, *others) for row in rows}) == 401
    assert all(row.keys() == {"prompt", "answer"} for rows in others for row in rows)
    assert others[-1] == [
        {"prompt": "Ann has 1000 pens, and loses 3. Twice the rest?", "answer": 1994}
    ]
    assert examples[0]["completion"] == f"({examples[0]['prompt'].split()[2]} - 3) * 2"


@pytest.mark.parametrize(
    ("reply", "paid"),
    [(" (9 - 3) / 4\n", 1), ("9 - 3 / 4", 0), ("3 / 0", 0), ("9 ** 9 ** 9", 0), ("It is", 0)],
)
def test_the_reward_pays_an_expression_with_the_right_value(reply, paid):
    assert REWARD["right_value"]([[{"role": "assistant", "content": reply}]], [1.5]) == [paid]
    assert math.isnan(REWARD["value_of"]("exit()"))
