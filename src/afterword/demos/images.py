"""Teach SmolVLM-256M-Instruct to count the red circles in a picture, from a reward alone."""

import random
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

import afterword
from afterword._support.terminal import one_line
from afterword.demos import circles
from afterword.runs.folder import RunFolder

SETTINGS: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "processor_kwargs": {"do_image_splitting": False},  # one tile a picture, and not 17
    "chat": True,
    "reward": circles.right_count,
    "max_new_tokens": 4,
}
STEPS, PICTURES, HELD_OUT = 60, 96, 64


def held_out() -> list[dict[str, Any]]:
    return circles.rows(random.Random("held out"), HELD_OUT)


def train(folder: Path, seed: int, **changes: Any) -> afterword.Run:
    own: dict[str, Any] = {"data": circles.rows(random.Random(seed), PICTURES), "seed": seed}
    own |= {"steps": STEPS, "eval_data": held_out(), "eval_every": STEPS, "eval_temperature": 0}
    return afterword.train(**SETTINGS | own | changes, out=folder, checkpoint_every=0)


def run(folder: Path, seed: int) -> None:
    run = train(folder, seed)
    samples = list(RunFolder(run.folder).read("eval_samples"))
    before, after = ([x for x in samples if x["step"] == step] for step in (0, run.step))
    table = Table("Held-out picture", "Red circles", "Before", "After")
    for old, new in list(zip(before, after, strict=True))[:8]:
        replies = (one_line(x["completion"], 40) for x in (old, new))
        table.add_row(str(old["row"] + 1), str(old["columns"]["answer"]), *replies)
    shares = (f"{x['reward/mean']:.0%}" for x in (run.evaluations[0], run.evaluations[-1]))
    table.add_row(f"Right, of {HELD_OUT}", "", *shares, style="bold")
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    console.print(f"See the pictures: afterword view {run.folder}", soft_wrap=True)
