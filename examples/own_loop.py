"""GRPO on the engine: teach distilgpt2 to continue reviews favourably.

Run it with `python examples/own_loop.py`, or unchanged with `torchrun --nproc-per-node 2`.
"""

import random
from importlib.resources import files
from statistics import fmean

import torch
from transformers import pipeline

import afterword
from afterword.objectives import group_advantages

STEPS, PROMPTS, GROUP = 40, 4, 8
openings = (files("afterword.demos") / "review_openings_train.txt").read_text().splitlines()
classify = pipeline(
    "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
)
engine = afterword.Engine(model="distilbert/distilgpt2")
order = random.Random(0)  # every process must choose the same prompts


def loss(trajectory, logprobs):
    # With one update for each batch the ratio is 1, so there is nothing to clip.
    return -trajectory.notes["advantage"] * logprobs.mean() / (PROMPTS * GROUP)


for step in range(1, STEPS + 1):
    batch = engine.sample(order.sample(openings, PROMPTS), group_size=GROUP, max_new_tokens=16)

    verdicts = classify([x.prompt + x.completion for x in batch], batch_size=len(batch))
    rewards = [x["score"] if x["label"] == "POSITIVE" else 1 - x["score"] for x in verdicts]
    advantages = group_advantages(torch.tensor(rewards), torch.tensor([x.group for x in batch]))
    for trajectory, advantage in zip(batch, advantages.tolist(), strict=True):
        trajectory.notes["advantage"] = advantage

    engine.forward_backward(batch, loss)
    update = engine.optim_step()
    if engine.rank == 0:
        print(f"step {step}: reward {fmean(rewards):.3f}, gradient norm {update['grad_norm']:.4f}")

engine.save("runs/own_loop")
