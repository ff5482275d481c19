"""Teach SmolLM2-135M-Instruct to solve word problems, inside a program on the openai client."""

import random
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

import afterword
from afterword._support.terminal import one_line
from afterword.demos.word_problems import demonstrations, problems
from afterword.runs.folder import RunFolder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_START: dict[str, Any] = {
    "algorithm": "sft",
    "steps": 12,
    "prompts_per_step": 8,
    "lr": 2e-4,
    "lr_schedule": "linear",
}
ROLLOUTS: dict[str, Any] = {"agent": "afterword.demos.agent_program:solve", "max_new_tokens": 40}
RL: dict[str, Any] = {"steps": 28, "prompts_per_step": 4, "group_size": 8, "lr": 1.5e-5}
HELD_OUT = 96
_IN_ORDER: dict[str, Any] = {"shuffle": False, "checkpoint_every": 0}


def warm_start(folder: Path, seed: int) -> None:
    """Teach the form of a call, but not which operation a problem needs."""
    generator = random.Random(f"warm start {seed}")
    rows = problems(generator, 24)
    generator.shuffle(rows)
    data = list(demonstrations(rows))
    afterword.train(model=MODEL, data=data, out=folder, seed=seed, **WARM_START, **_IN_ORDER)


def train(start: Path, folder: Path, seed: int, **settings: Any) -> afterword.Run:
    """Train the warm start by RL. Each step has one problem of each kind."""
    data = problems(random.Random(f"training {seed}"), RL["steps"] * RL["prompts_per_step"])
    held_out = {"eval_data": problems(random.Random(0), HELD_OUT, True), "eval_every": RL["steps"]}
    settings = ROLLOUTS | RL | _IN_ORDER | held_out | settings
    return afterword.train(model=start, data=data, out=folder, seed=seed, **settings)


def run(folder: Path, seed: int) -> None:
    warm_start(folder / "warm-start", seed)
    run = train(folder / "warm-start", folder / "rl", seed)
    samples = list(RunFolder(run.folder).read("eval_samples"))
    before, after = ([s for s in samples if s["step"] == step] for step in (0, run.step))
    table = Table("Held-out problem", "After the warm start", "After RL", show_lines=True)
    for old, new in list(zip(before, after, strict=True))[:4]:
        table.add_row(_problem(old), _attempt(old), _attempt(new))
    first, last = run.evaluations[0], run.evaluations[-1]
    table.add_row("Solved", *(f"{e['reward/mean']:.0%}" for e in (first, last)), style="bold")
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    console.print(f"Serve it: afterword serve --model {run.folder}", soft_wrap=True)


def _problem(sample: dict[str, Any]) -> str:
    prompt = sample["prompt"]
    return prompt if isinstance(prompt, str) else prompt[-1]["content"]


def _attempt(sample: dict[str, Any]) -> str:
    calls = [call for x in sample.get("messages", ()) for call in x.get("tool_calls", ())]
    steps = [str(call["function"]["arguments"].get("expression")) for call in calls]
    text = one_line(" = ".join([*steps, sample["completion"]]), 80)
    return f"{text} ({'right' if sample['reward'] else 'wrong'})"
