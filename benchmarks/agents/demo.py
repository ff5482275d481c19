"""Run `afterword demo agent`, and its controls: the tool turned off, and shuffled rewards.

python -m benchmarks.agents.demo FOLDER SEED [--shuffled]
"""

import argparse
import random
from pathlib import Path
from unittest.mock import patch

import afterword
from afterword.demos import agent as demo
from afterword.demos import agent_program
from afterword.demos.word_problems import problems
from afterword.runs.folder import RunFolder
from benchmarks.common import record


def solved(model, seed):
    data = problems(random.Random(0), demo.HELD_OUT, True)
    return afterword.evaluate(model=model, data=data, seed=seed, **demo.ROLLOUTS)["reward/mean"]


def with_tool_off(folder, seed):
    """Score the trained model with a tool that gives no result."""
    with patch.object(agent_program, "calculate", lambda _: "Error: the tool is off"):
        return solved(folder / "rl", seed)


def with_shuffled_rewards(folder, seed):
    """Train from the same warm start, with each batch's rewards dealt out at random."""
    earned, generator = [], random.Random(seed)

    def agent(base_url, api_key, prompt, answer):
        earned.append(agent_program.solve(base_url, api_key, prompt, answer))

    def dealt(completions):
        generator.shuffle(earned)
        return [earned.pop() for _ in completions]

    settings = {"agent": agent, "reward": dealt, "eval_data": None, "eval_every": None}
    demo.train(folder / "warm-start", folder / "shuffled", seed, **settings)
    return solved(folder / "shuffled", seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the demo is run into it, unless it has been")
    parser.add_argument("seed", type=int)
    parser.add_argument("--shuffled", action="store_true", help="as long again as the demo")
    given = parser.parse_args()
    folder, seed = given.folder, given.seed
    if not folder.exists():
        demo.run(folder, seed)
    before, after = (line["reward/mean"] for line in RunFolder(folder / "rl").read("evals"))
    result = {"seed": seed, "warm start": before, "rl": after}
    result["tool off"] = with_tool_off(folder, seed)
    if given.shuffled:
        result["shuffled"] = with_shuffled_rewards(folder, seed)
    record("agent_demo", result)


if __name__ == "__main__":
    main()
