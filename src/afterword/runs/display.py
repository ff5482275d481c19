"""Show a run's progress, some of its samples, and its evaluations."""

import re
from collections.abc import Sequence
from contextlib import ExitStack

from afterword._support.json_types import JsonObject
from afterword._support.progress import Progress
from afterword._support.terminal import one_line, say
from afterword.runs.callback import Callback, Run
from afterword.trajectory import Trajectory

_HELD_OUT = {
    "reward/mean": "reward",
    "accuracy": "accuracy",
    "teacher/kl": "teacher KL",
    "loss": "loss",
    "check/mean": "check",
}
_OF_A_TASK = re.compile("tasks/[^/]+/reward")


class Display(Callback):
    """The callback that prints progress, samples and evaluations."""

    def on_start(self, run: Run) -> None:
        self.steps, self._stack = run.settings["steps"], ExitStack()
        self.progress = self._stack.enter_context(Progress("training", self.steps, run.step))

    def on_batch(self, run: Run, trajectories: Sequence[Trajectory]) -> None:
        if run.step % max(10, self.steps // 10) == 1 and trajectories[0].completion:
            first = trajectories[0]
            prompt = first.prompt if isinstance(first.prompt, str) else first.prompt[-1]["content"]
            if isinstance(prompt, list):  # of parts
                prompt = " ".join(
                    x.get("text") or "[picture]" for x in prompt if isinstance(x, dict)
                )
            shown = f"{one_line(str(prompt), 80)} ▸ {one_line(first.completion, 200)}"
            is_scored = first.reward is not None or first.reward_parts
            reward = f", reward {_number(first.reward)}" if is_scored else ""
            say(f"  sample{reward}: {shown}", "dim")

    def on_step(self, run: Run, metrics: JsonObject) -> None:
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
        self.progress.finish_step(run.step, status)

    def on_evaluation(
        self, run: Run, metrics: JsonObject, trajectories: Sequence[Trajectory]
    ) -> None:
        name = next((x for x in _HELD_OUT if x in metrics), "loss")
        line = f"Held-out {_HELD_OUT[name]} at step {run.step}: {_number(metrics.get(name))}"
        if interval := metrics.get(f"{name.partition('/')[0]}/interval"):
            line += f" (95% interval {interval[0]:.3f} to {interval[1]:.3f})"
        others = (x for x in _HELD_OUT if x != name and metrics.get(x) is not None)
        line += "".join(f", {_HELD_OUT[x]} {_number(metrics[x])}" for x in others)
        say(line, "bold")
        tasks = {k.split("/")[1]: x for k, x in metrics.items() if _OF_A_TASK.fullmatch(k)}
        if tasks:
            say("  " + ", ".join(f"{task} {_number(x)}" for task, x in tasks.items()))

    def on_end(self, run: Run) -> None:
        self._stack.close()


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"
