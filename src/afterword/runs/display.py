"""Show a run's progress: a bar on a terminal, or a line now and then in a log file."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from afterword._support.terminal import console, one_line, progress_bar, say
from afterword.runs.callback import Callback, Run
from afterword.trajectory import Trajectory

_HELD_OUT = {
    "reward/mean": "reward",
    "accuracy": "accuracy",
    "teacher/kl": "teacher KL",
    "loss": "loss",
}


class Display(Callback):
    """The callback that prints progress, samples and evaluations."""

    def __init__(self) -> None:
        self.bar = progress_bar()

    def on_start(self, run: Run) -> None:
        self.steps, self.first, self.began = run.settings["steps"], run.step, time.monotonic()
        self.task = self.bar.add_task("training", total=self.steps, completed=run.step, status="")
        self.bar.start()

    def on_batch(self, run: Run, trajectories: Sequence[Trajectory]) -> None:
        if run.step % max(10, self.steps // 10) == 1 and trajectories[0].completion:
            first = trajectories[0]
            prompt = first.prompt if isinstance(first.prompt, str) else first.prompt[-1]["content"]
            shown = f"{one_line(str(prompt), 80)} ▸ {one_line(first.completion, 200)}"
            is_scored = first.reward is not None or first.reward_parts
            reward = f", reward {_number(first.reward)}" if is_scored else ""
            say(f"  sample{reward}: {shown}", "dim")

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        names = {
            "reward/mean": "reward",
            "kl": "KL",
            "teacher/kl": "teacher KL",
            "entropy": "entropy",
        }
        if metrics["tokens/sampled"] is None:
            names = {"loss": "loss", "accuracy": "accuracy", "margin": "margin"}
        values = {label: metrics.get(key) for key, label in names.items()}
        status = "  ".join(f"{label} {_number(x)}" for label, x in values.items() if x is not None)
        self.bar.update(self.task, completed=run.step, status=status)
        if not console.is_terminal and run.step % max(1, self.steps // 25) == 0:
            pace = (time.monotonic() - self.began) / max(run.step - self.first, 1)
            left = timedelta(seconds=round(pace * (self.steps - run.step)))
            say(f"step {run.step}/{self.steps}  {status}  {left} left")

    def on_evaluation(
        self, run: Run, metrics: dict[str, Any], trajectories: Sequence[Trajectory]
    ) -> None:
        name = next((x for x in _HELD_OUT if x in metrics), "loss")
        line = f"Held-out {_HELD_OUT[name]} at step {run.step}: {_number(metrics.get(name))}"
        if interval := metrics.get(f"{name.partition('/')[0]}/interval"):
            line += f" (95% interval {interval[0]:.3f} to {interval[1]:.3f})"
        others = (x for x in _HELD_OUT if x != name and metrics.get(x) is not None)
        line += "".join(f", {_HELD_OUT[x]} {_number(metrics[x])}" for x in others)
        say(line, "bold")

    def on_end(self, run: Run) -> None:
        if console.is_terminal:
            self.bar.stop()


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"
