"""Memory RL on bAbI task 1 (Weston et al., 2015): a frozen model reads one sentence a turn.

FOLDER holds qa1_single-supporting-fact_train.txt and _test.txt, and GSM8K is that set's
test.jsonl. No run reads a test file until it has ended. Finished runs in --out are not made again.
"""

import argparse
import json
import random
import re
import time
from pathlib import Path

import torch

import afterword
from afterword.methods.memory.conversation import load_memory_policy
from afterword.methods.memory.hooks import Reading
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler
from afterword.settings.data import DataSettings
from afterword.settings.model import ModelSettings
from benchmarks.common import record

NAMES = ["Daniel", "John", "Mary", "Sandra"]
PLACES = ["bathroom", "bedroom", "garden", "hallway", "kitchen", "office"]
SCORING = {"reward": "exact", "max_new_tokens": 4}
SETTINGS = SCORING | {"memory": True, "memory_banks": 1, "memory_width": 64, "prompts_per_step": 16}
QUIET = {"quiet": True, "report": False, "trackers": "none", "checkpoint_every": 0}
FIRST_QUESTION = {"method": "supervised", "turns": 1}
READINGS = {
    "sampled": {},
    "greedy": {"temperature": 0},
    "wiped": {"temperature": 0, "memory_control": "wiped"},
}
UNRELATED = 32  # of GSM8K's questions


def stories(folder, split):
    result = []
    for line in (folder / f"qa1_single-supporting-fact_{split}.txt").read_text().splitlines():
        number, rest = line.split(" ", 1)
        if number == "1":
            result.append([])
        result[-1].append(dict(zip(("query", "answer"), rest.split("\t"), strict=False)))
    return result


def renamed(story, generator):
    """180 stories are soon known by heart, so each is retold with other names and places."""
    new = {
        word: other
        for words in (NAMES, PLACES)
        for word, other in zip(words, generator.sample(words, len(words)), strict=True)
    }
    return [
        {key: re.sub(r"\w+", lambda x: new.get(x[0], x[0]), text) for key, text in turn.items()}
        for turn in story
    ]


def episodes(told):
    return [first | {"interactions": rest} for first, *rest in told]


def guessed(story, generator):
    return [x | {"answer": generator.choice(PLACES)} if "answer" in x else x for x in story]


def plans(told, out, generator):
    """Return each run's settings by its name, after any run that it starts from."""
    guesses = episodes(guessed(story, generator) for story in told)
    supervised = [FIRST_QUESTION | {"steps": 200}, {"method": "supervised", "steps": 150}]
    rl = {"model": out / "supervised", "stages": [{"steps": 40, "lr": 1e-4}]}
    from_rewards = [
        {"turns": 1, "steps": 150, "lr": {"reader": 3e-4, "writer": 1e-3}},
        {"turns": 1, "steps": 150},
        {"steps": 60},
    ]
    rewards = {"model": out / "form", "stages": from_rewards}
    rewards |= {"prompts_per_step": 48, "update_epochs": 1}
    return {
        "supervised": {"stages": supervised},
        "unretained": {"stages": [FIRST_QUESTION | {"steps": 100}], "retain_coef": 0},
        "rl": rl,
        "rl-whitened": rl | {"normalize_advantages": True, "entropy_coef": 0.01},
        "form": {"stages": [FIRST_QUESTION | {"steps": 40}], "data": guesses},
        "rewards": rewards,
        "no-unlikelihood": rewards | {"unlikelihood_coef": 0},
        "random-rewards": rewards | {"data": guesses},
    }


@torch.no_grad()
def kl_from_base(run, test, queries):
    """KL(no memory || filled memory) a token, over the vocabulary, on the base's own replies."""
    memory_policy = load_memory_policy(ModelSettings(model=str(run)), DataSettings())
    policy, memory, kls = memory_policy.policy, memory_policy.memory, []

    def ids(query, answer=None):
        return sum(memory_policy.ids([memory_policy.exchange(query, answer, None, "", {})])[0], ())

    requests = [SampleRequest(ids(query), (index,)) for index, query in enumerate(queries)]
    replies = PolicySampler(policy).sample(requests, SamplingParams(64))
    with policy.fixed_weights():
        for reply, story in zip(replies, test, strict=False):
            state = memory.reset((0,))[None]
            for turn in story:
                state = memory_policy.write(state, [0], [ids(turn["query"], turn.get("answer"))])
            own, read = (
                policy.path.outputs(reply.rows, hook).logits(slice(None)).float().log_softmax(-1)
                for hook in (None, Reading(memory, memory_policy.layers, state))
            )
            kls.append((own.exp() * (own - read)).sum(-1))
    return torch.cat(kls).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--gsm8k", type=Path, metavar="GSM8K", help="also measure the KL on it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", metavar="RUN", help="by default, all")
    parser.add_argument("--out", type=Path, default="runs/babi")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    generator, test = random.Random(given.seed), stories(given.folder, "test")
    told = [renamed(story, generator) for story in 20 * stories(given.folder, "train")]
    shared = SETTINGS | QUIET | {"model": given.model, "data": episodes(told), "seed": given.seed}
    out = given.out / f"{Path(given.model).name}-{given.seed}"
    for name, own in plans(told, out, generator).items():
        if name not in (given.only or [name]) or (out / name / "model").exists():
            continue
        began, run = time.process_time(), out / name
        afterword.train(**shared | own, out=run)
        result = {"model": given.model, "run": name, "seed": given.seed}
        result["cpu_minutes"] = (time.process_time() - began) / 60
        for label, options in READINGS.items():
            scored = afterword.evaluate(model=run, data=episodes(test), **SCORING, **options)
            result[label] = scored["reward/mean"]
        if given.gsm8k:
            lines = given.gsm8k.read_text("utf-8").splitlines()[:UNRELATED]
            result["kl"] = kl_from_base(run, test, [json.loads(x)["question"] for x in lines])
        record("babi", result)


if __name__ == "__main__":
    main()
