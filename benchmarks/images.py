"""`afterword demo images` with its controls, and a step on its task beside TRL's.

`learn SEED...` scores held-out pictures before and after, and again with the pictures shuffled
among the rows. `shuffled` trains on rewards that are dealt out at random. `speed` times steps on
new pictures, by turns, with the tower frozen on both sides.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import torch

import afterword
from afterword.demos import circles, images
from benchmarks.common import record
from benchmarks.speed.child import Child

QUIET = {"quiet": True, "trackers": "none"}
MEASURES = ("seconds", "sampling", "tokens", "peak_gib")


def shuffled(completions, answer, trainer_state):
    rewards = circles.right_count(completions, answer)
    random.Random(trainer_state.global_step).shuffle(rewards)
    return rewards


def learn(seed, is_shuffled):
    with tempfile.TemporaryDirectory() as folder:
        own = {"reward": shuffled, "eval_reward": circles.right_count} if is_shuffled else {}
        began = time.monotonic()
        run = images.train(Path(folder), seed, **QUIET | own)
        result = {"seed": seed, "shuffled_rewards": is_shuffled, "threads": torch.get_num_threads()}
        result["minutes"] = round((time.monotonic() - began) / 60, 1)
        name = "check" if is_shuffled else "reward"
        for when, line in (("before", run.evaluations[0]), ("after", run.evaluations[-1])):
            result[when] = [round(x, 3) for x in (line[f"{name}/mean"], *line[f"{name}/interval"])]
        if not is_shuffled:
            rows = images.held_out()
            others = random.Random(seed).sample(rows, len(rows))
            rows = [x | {"image": y["image"]} for x, y in zip(rows, others, strict=True)]
            scoring = {name: images.SETTINGS[name] for name in ("reward", "max_new_tokens")}
            scores = afterword.evaluate(model=folder, data=rows, temperature=0, **scoring)
            result["shuffled_pictures"] = scores["reward/mean"]
    return result


def speed(given):
    task = {"prompts": given.prompts, "precision": given.precision}
    result = task | {"micro_batch": given.micro_batch, "afterword": [], "trl": []}
    with (
        Child("ours.pictures", **task) as ours,
        Child("peer.pictures", **task, micro_batch=given.micro_batch) as peer,
    ):
        for _ in range(given.steps):
            for side, child in (("afterword", ours), ("trl", peer)):
                step = child.next()
                result[side].append({name: round(step[name], 2) for name in MEASURES})
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["learn", "shuffled", "speed"])
    parser.add_argument("seeds", nargs="*", type=int, default=[0])
    parser.add_argument(
        "--prompts", type=int, default=2, help="in a timed step, each with 8 samples"
    )
    parser.add_argument("--steps", type=int, default=3, help="the first is warm-up")
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's")
    parser.add_argument("--precision", default="bf16", choices=["bf16", "fp32"])
    given = parser.parse_args()
    if given.part == "speed":
        record("images_speed", speed(given))
    for seed in given.seeds if given.part != "speed" else ():
        record("images", learn(seed, given.part == "shuffled"))


if __name__ == "__main__":
    main()
