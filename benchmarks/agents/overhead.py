"""Time the same 32 episodes through --env and through an openai-client agent.

python -m benchmarks.agents.overhead
"""

import time
from functools import cache
from operator import eq, truediv
from statistics import median

import openai

from afterword.chat.thinking import Thinking
from afterword.data.prompts import with_prompts
from afterword.data.table import read_table
from afterword.inference.settings import EvalSettings
from afterword.model.io.loading import load_policy
from afterword.rewards.workers import closing_workers
from afterword.rollouts.mixture import Mixture, Pick
from afterword.rollouts.prompts import encode_task
from afterword.rollouts.task import Task, way_of
from afterword.sampling.interface import SamplingParams
from afterword.sampling.sampler import PolicySampler
from afterword.settings.sampling import THINK_TAGS
from benchmarks.common import record

TURNS, ROUNDS, FOLLOW_UP = 3, 3, "Go on."
SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": [f"Tell me about {topic}." for topic in ("tides", "bees", "glass", "chess")],
    "chat": True,
    "max_new_tokens": 16,
    "precision": "fp32",
}


class Environment:
    def reset(self):
        self.turns = 0

    def step(self, action):
        self.turns += 1
        return FOLLOW_UP, 0.0, self.turns == TURNS


async def converse(client, messages):
    for _ in range(TURNS):
        completion = await client.chat.completions.create(model="any", messages=messages)
        messages += [completion.choices[0].message, {"role": "user", "content": FOLLOW_UP}]
    return 0.0


@cache
def shared_client(base_url):
    return openai.AsyncOpenAI(base_url=base_url, api_key="replaced")


async def with_shared_client(base_url, api_key, prompt):
    return await converse(shared_client(base_url).with_options(api_key=api_key), prompt)


async def with_new_client(base_url, api_key, prompt):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        return await converse(client, prompt)


WAYS = {
    "env": {"env": Environment},
    "shared client": {"agent": with_shared_client},
    "new client": {"agent": with_new_client},
}


def task(policy, way):
    given, codec = EvalSettings.parse(SETTINGS | way), policy.codec
    table = with_prompts(read_table(given.inputs.data), given.inputs)
    prompts, thinking = encode_task(table, codec, given), Thinking(codec.tokenizer, THINK_TAGS)
    sampler, sampling = PolicySampler(policy), SamplingParams.of(given.sampling)
    return Task(table, prompts, way_of(given, table, codec), sampler, sampling, 8, thinking, None)


@closing_workers()
def main():
    given = EvalSettings.parse(SETTINGS)
    policy = load_policy(given.policy)
    tasks = {name: task(policy, way) for name, way in WAYS.items()}
    seconds, actions = {name: [] for name in WAYS}, {name: [] for name in WAYS}
    for seed in range(1 + ROUNDS):  # the first is a warm-up
        for name, each in tasks.items():
            start = time.perf_counter()
            trajectories = Mixture([each]).sample([Pick(0, x) for x in each.prompts], (seed,))
            print(f"{name}: {time.perf_counter() - start:.2f} s", flush=True)
            if seed:
                seconds[name].append(round(time.perf_counter() - start, 3))
                actions[name] += [x.action_ids for x in trajectories]
    for name in WAYS:
        result = {
            "way": name,
            "seconds": seconds[name],
            "tokens": sum(map(len, actions[name])),
            "same episodes as env": sum(map(eq, actions[name], actions["env"])),
            "overhead": round(median(map(truediv, seconds[name], seconds["env"])) - 1, 3),
        }
        record("agent_overhead", result)


if __name__ == "__main__":
    main()
