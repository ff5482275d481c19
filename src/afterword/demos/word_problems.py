"""Word problems whose numbers are too large to guess, and chats that show how to call a tool."""

import random
import re
from collections.abc import Iterator
from itertools import cycle, islice, product
from typing import Any

from afterword.demos.agent_program import TOOLS, calculate

WORDINGS = {
    "+": "{name} has {a} {things} and buys {b} more. How many are there together?",
    "-": "{name} had {a} {things} and sold {b}. How many are left?",
    "*": "{name} packs {a} boxes of {b} {things} each. How many {things} is that?",
    "/": "{name} shares {a} {things} equally among {b} friends. What does each get?",
}
NAMES = ["Ann", "Tom", "Mia", "Sam", "Eve", "Ben"], ["Joe", "Amy", "Max"]  # trained, held out
THINGS = ["pens", "eggs", "cards", "coins", "books", "nails"], ["shells", "stamps", "beads"]


def problems(generator: random.Random, count: int, held_out: bool = False) -> list[dict[str, Any]]:
    """Make problems of each kind in turn. Held-out ones have other names, things and numbers."""
    firsts = [a for a in range(101, 999) if (a % 7 == 0) == held_out]
    rows = []
    for sign, wording in islice(cycle(WORDINGS.items()), count):
        a, b = generator.choice(firsts), generator.randrange(12, 99)
        a *= b if sign == "/" else 1
        name, things = generator.choice(NAMES[held_out]), generator.choice(THINGS[held_out])
        prompt = wording.format(a=a, b=b, name=name, things=things)
        rows.append({"prompt": prompt, "answer": calculate(f"{a} {sign} {b}")})
    return rows


def demonstrations(rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Answer each problem with all four operations, which shows the form of a call and no more."""
    for row, sign in product(rows, WORDINGS):
        expression = f" {sign} ".join(re.findall(r"\d+", row["prompt"]))
        call = {"name": "calculate", "arguments": {"expression": expression}}
        messages = [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": calculate(expression)},
            {"role": "assistant", "content": calculate(expression)},
        ]
        yield {"messages": messages, "tools": TOOLS}
