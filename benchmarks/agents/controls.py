"""Controls for a finished run of learning.py: the tool turned off, and shuffled rewards.

python -m benchmarks.agents.controls FOLDER SEED [tool-off] [shuffled]
"""

import random
import sys
from pathlib import Path
from unittest.mock import patch

import afterword
from benchmarks.agents import learning, program
from benchmarks.agents.word_problems import problems


def solved(model, seed):
    data = problems(random.Random(0), learning.HELD_OUT, True)
    return afterword.evaluate(model=model, data=data, seed=seed, **learning.ROLLOUTS)["reward/mean"]


def tool_off(folder, seed):
    """Score the trained model with a tool that gives no result."""
    with patch.object(program, "calculate", lambda _: "Error: the tool is off"):
        print("With the tool off, after RL:", solved(folder / "rl", seed))


def shuffled(folder, seed):
    """Train from the same warm start, with each batch's rewards dealt out at random."""
    earned, generator = [], random.Random(seed)

    def agent(base_url, api_key, prompt, answer):
        earned.append(program.solve(base_url, api_key, prompt, answer))

    def dealt(completions):
        generator.shuffle(earned)
        return [earned.pop() for _ in completions]

    settings = {"agent": agent, "reward": dealt, "eval_data": None, "eval_every": None}
    learning.train(folder / "warm-start", folder / "shuffled", seed, **settings)
    print("After RL on shuffled rewards:", solved(folder / "shuffled", seed))


if __name__ == "__main__":
    for name in sys.argv[3:] or ["tool-off", "shuffled"]:
        {"tool-off": tool_off, "shuffled": shuffled}[name](Path(sys.argv[1]), int(sys.argv[2]))
