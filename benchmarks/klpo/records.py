"""Per correction: bytes per stored token, gradient error against `full`, and time per update.

Rollouts of SmolLM2 are stored once for each kind of record. Each correction then takes the same
LoRA gradient, at a policy that two updates have moved away from the sampler.
"""

import argparse
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import afterword
from afterword.methods.klpo.store import Store
from benchmarks.common import record, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = {"prompts_per_step": 4, "group_size": 1, "steps": 1, "shuffle": False, "precision": "fp32"}
CASES = [
    ("full", "hidden"),
    ("moment", "moment"),
    ("stratified_safe", "sparse"),
    ("mc", "sparse"),
    ("topk", "sparse"),
    ("binary", "sparse"),
]


class Gradient(afterword.Callback):
    def on_gradient(self, run):
        self.value = torch.cat(
            [p.grad.flatten() for p in run.model.parameters() if p.requires_grad]
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="GSM8K's JSON Lines")
    data = {"data": parser.parse_args().questions, "prompt_column": "question", "chat": True}
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        for index, (correction, kind) in enumerate(CASES):
            afterword.collect(
                model=base,
                **data,
                **BATCH,
                reward=lambda completions: [1, 0, 1, 0],
                max_new_tokens=64,
                correction=correction,
                record=kind,
                out=Path(scratch, str(index)),
                quiet=True,
            )
        model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
        train(model=model, rollouts=Path(scratch, "1"), **BATCH | {"steps": 2}, lr=3e-4)
        for index, (correction, kind) in enumerate(CASES):
            store, gradient = Path(scratch, str(index)), Gradient()
            settings = {
                "rollouts": store,
                "correction": correction,
                "lr": 0,
                "callbacks": [gradient],
            }
            metrics = train(model=model, **BATCH, **settings).metrics
            if correction == "full":
                exact = gradient.value
            result = {"correction": correction, "record": kind, "kl": metrics["replay/kl"]}
            result["bytes per token"] = Store(store).summary()["bytes_per_token"]
            result["gradient error"] = float((gradient.value - exact).norm() / exact.norm())
            record("klpo_records", result | {"seconds": metrics["time/update"]})


if __name__ == "__main__":
    main()
