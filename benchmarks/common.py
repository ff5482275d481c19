"""What the experiments share: the reviews task, and a file of results that grows run by run."""

import json
import tempfile
from pathlib import Path

import torch
import transformers

import afterword
from afterword.demos.reviews import SETTINGS
from afterword.model.policy import Policy

RESULTS = Path(__file__).with_name("results")
FIGURES = Path(__file__).parent.parent / "docs" / "figures"
# With a fixed rate, so that what is compared differs in nothing else.
DEMO = SETTINGS | {"lr": 4e-5}
REVIEWS = {name: value for name, value in DEMO.items() if name != "kl_coef"}


def train(**settings):
    """A run that leaves nothing behind."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"quiet": True, "report": False, "trackers": "none", "checkpoint_every": 0}
        return afterword.train(out=folder, **settings | quiet)


def start_policy(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return Policy(model, transformers.AutoTokenizer.from_pretrained(name))


class Curve(afterword.Callback):
    """At each evaluation, held-out reward and the KL per completion from the starting model."""

    def __init__(self, start):
        self.start, self.points = start, []

    @torch.no_grad()
    def on_evaluation(self, run, metrics, trajectories):
        reference = self.start(trajectories).logprobs.sum().item()
        own = sum(sum(row.sampler_logprobs) for row in trajectories)
        kl = (own - reference) / len(trajectories)
        self.points.append({"step": run.step, "reward": metrics["reward/mean"], "kl": kl})


def record(experiment, result):
    RESULTS.mkdir(exist_ok=True)
    with (RESULTS / f"{experiment}.jsonl").open("a") as file:
        print(json.dumps(result), file=file)
    print(json.dumps(result), flush=True)


def recorded(experiment):
    path = RESULTS / f"{experiment}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
