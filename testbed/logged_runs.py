"""Runs' folders with made-up logs, in the form that training writes. Nothing here needs torch."""

import random
from itertools import product
from pathlib import Path
from statistics import fmean

from afterword.runs.folder import RunFolder
from afterword.settings.config_file import Config

HOSTILE = "</script><img src=x onerror=alert(1)> \x1b[31m \u202e {{ 7 * 7 }} " + "w" * 300
TASKS = "sums", "tides"
WORDS = "the a tide port ship harbour high low water at noon is was so then we find table time"


class LoggedRun:
    """A run of two tasks, one of them with tools, whose reward rises as steps are added."""

    def __init__(self, path, seed=0, prompts=4, group_size=4, words=12, **settings):
        Path(path).mkdir(parents=True)
        self.path, self.folder, self.random = Path(path), RunFolder(path), random.Random(seed)
        self.prompts, self.group_size, self.words, self.step = prompts, group_size, words, 0
        self.config = Config({"model": "a-model", "algorithm": "dapo", "steps": 100} | settings)
        self.folder.begin(self.config, None)

    def train(self, steps, eval_every=0):
        for _ in range(steps):
            if eval_every and not self.step:
                self.evaluate()
            self.step += 1
            first = (self.step - 1) * self.prompts
            rows = [(first + group) % (3 * self.prompts) for group in range(self.prompts)]
            lines = [x for group, row in enumerate(rows) for x in self.group(group, row)]
            self.folder.append("samples", lines)
            if eval_every and self.step % eval_every == 0:
                self.evaluate()
            self.folder.append("metrics", [self.metrics(lines)])
        return self

    def resume_from(self, step):
        self.folder.begin(self.config, step)
        self.step = step

    def metrics(self, lines):
        line = {"step": self.step, "reward/mean": fmean(x["reward"] for x in lines)}
        for task in TASKS:
            rewards = [x["reward"] for x in lines if x["task"] == task]
            line[f"tasks/{task}/reward"] = line[f"tasks/{task}/reward/mean"] = fmean(rewards)
            line[f"tasks/{task}/share"] = len(rewards) / len(lines)
        line |= {f"rewards/{k}": fmean(x["rewards"][k] for x in lines) for k in ("right", "tidy")}
        others = "entropy grad_norm loss time/sample time/update time/step tokens/trained"
        return line | {name: 1 + self.random.random() / 10 for name in others.split()}

    def group(self, group, row):
        lines = [self.sample(group, row) for _ in range(self.group_size)]
        mean = fmean(x["reward"] for x in lines)
        lines[0]["columns"] = {"answer": 2 * row, "source": f"ledger-{row}"}
        return [x | {"advantage": round(x["reward"] - mean, 4)} for x in lines]

    def sample(self, group, row):
        chance = self.random.random
        right, tidy = float(chance() < min(0.9, 0.1 + self.step / 25)), round(chance() / 4, 3)
        words = self.random.choices(WORDS.split(), k=self.random.randint(1, 2 * self.words))
        reply = f"{' '.join(words)}: {2 * row + (not right)}"
        line = {
            "step": self.step,
            "row": row,
            "task": TASKS[row % 2],
            "prompt": [{"role": "user", "content": f"What is twice {row}?"}],
            "completion": f"<think>a plan</think>{reply}",
            "reward": right + tidy,
            "finish": "length" if chance() < 0.2 else "eos",
            "group": group,
            "rewards": {"right": right, "tidy": tidy},
            "tokens": len(words) + 4,
            "notes": {"verdict": "agrees" if right else "off by one"},
        }
        if row % 2:
            call = {"function": {"name": "tide", "arguments": {"port": "Hull"}}}
            line["messages"] = [
                {"role": "assistant", "content": "", "thinking": "a plan", "tool_calls": [call]},
                {"role": "tool", "content": "7 metres"},
                {"role": "assistant", "content": reply},
            ]
        return line

    def evaluate(self, rows=40):
        lines = [self.sample(row, row) for row in range(rows)]
        lines = [x | {"check": self.check(x), "columns": {"answer": 2 * x["row"]}} for x in lines]
        metrics = {"step": self.step, "samples": rows}
        for task, name in product(("", *TASKS), ("reward", "check")):
            mean = fmean(x[name] for x in lines if task in ("", x["task"]))
            key = f"tasks/{task}/{name}" if task else name
            metrics |= {f"{key}/mean": mean, f"{key}/interval": [mean - 0.15, mean + 0.15]}
        self.folder.append("evals", [metrics])
        self.folder.append("eval_samples", lines)

    def check(self, line):
        return line["rewards"]["right"]


class GamedRun(LoggedRun):
    """The same, with a check that falls."""

    def check(self, line):
        return float(self.random.random() < 0.9 - self.step / 25)
