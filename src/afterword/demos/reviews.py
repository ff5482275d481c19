"""Teach distilgpt2 to continue review openings favourably, with a classifier as reward."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

import afterword
from afterword._support.terminal import one_line
from afterword.runs.folder import RunFolder

SETTINGS: dict[str, Any] = {
    "model": "distilbert/distilgpt2",
    "data": Path(__file__).with_name("review_openings_train.txt"),
    "eval_data": Path(__file__).with_name("review_openings_test.txt"),
    "reward": "model:distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE",
    "steps": 40,
    "prompts_per_step": 4,
    "group_size": 8,
    "max_new_tokens": 16,
    "kl_coef": 0.1,
    "eval_samples": 4,
    "eval_every": 40,
    "checkpoint_every": 0,
}


def run(folder: Path, seed: int) -> None:
    run = afterword.train(**SETTINGS, out=folder, seed=seed)
    samples = list(RunFolder(folder).read("eval_samples"))
    before, after = ([s for s in samples if s["step"] == step] for step in (0, run.step))
    table = Table("Held-out opening", "Before", "After", show_lines=True)
    for old, new in list(zip(before, after, strict=True))[:: len(before) // 6][:6]:
        table.add_row(old["prompt"], _scored(old), _scored(new))
    first, last = run.evaluations[0], run.evaluations[-1]
    table.add_row("Mean reward", *(f"{e['reward/mean']:.3f}" for e in (first, last)), style="bold")
    table.add_row("Distinct word pairs", f"{variety(before):.0%}", f"{variety(after):.0%}")
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    console.print(
        f'Try it: afterword generate --model {folder} --prompt "The hotel was" --max-new-tokens 16',
        soft_wrap=True,
    )


def variety(samples: list[dict[str, Any]]) -> float:
    """Return the share of the samples' word pairs that differ: it falls if the texts grow alike."""
    pairs = [pair for sample in samples for pair in pairwise(sample["completion"].split())]
    return len(set(pairs)) / max(len(pairs), 1)


def _scored(sample: dict[str, Any]) -> str:
    return f"{one_line(sample['completion'].strip(), 120)} ({sample['reward']:.2f})"
