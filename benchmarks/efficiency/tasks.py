"""The tasks on which samples are counted: four on a tiny model, and two on real ones.

No prompt comes twice in a run, so each batch's reward is measured on prompts not yet trained on.
`reviews` has too few prompts for that, and is evaluated after each step.
"""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, pairwise

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.common import REVIEWS

LETTERS = "abcdefghijklmnop"
_fixed = random.Random(0)
CIPHER = dict(zip(LETTERS, _fixed.sample(LETTERS, len(LETTERS)), strict=True))
GOOD_PAIRS = {(a, b) for a in LETTERS for b in _fixed.sample(LETTERS.replace(a, ""), 3)}
CHAIN = {a: [_fixed.lognormvariate(0, 1.5) for _ in LETTERS] for a in LETTERS}


@dataclass(frozen=True)
class Task:
    settings: Callable[[], dict]  # of the model, the data and the reward
    goal: float
    most_steps: int
    batch: int  # completions in a step
    lr: float  # where a search for the best fixed rate begins


def tokenizer():
    vocabulary = {token: index for index, token in enumerate([*LETTERS, "<eos>"])}
    core = Tokenizer(models.WordLevel(vocabulary))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")


@cache
def pretrained(demonstrate, length, steps):
    """A GPT-2 of one layer and width 32, taught to continue random prompts like `demonstrate`."""
    sizes = {"n_embd": 32, "n_inner": 64, "n_layer": 1, "n_head": 1, "n_positions": 16}
    tokens = {"vocab_size": len(LETTERS) + 1, "bos_token_id": None, "eos_token_id": len(LETTERS)}
    config = transformers.GPT2Config(
        **sizes, **tokens, initializer_range=0.08, tie_word_embeddings=False
    )
    torch.manual_seed(0)
    model, generator = transformers.GPT2LMHeadModel(config).eval(), random.Random(0)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    for _ in range(steps):
        prompts = ["".join(generator.choices(LETTERS, k=length)) for _ in range(64)]
        texts = [prompt + demonstrate(prompt, generator) for prompt in prompts]
        ids = torch.tensor([[LETTERS.index(letter) for letter in text] for text in texts])
        optimizer.zero_grad()
        logits = model(ids[:, :-1]).logits[:, length - 1 :]
        torch.nn.functional.cross_entropy(logits.mT, ids[:, length:]).backward()
        optimizer.step()
    model.zero_grad()
    return model


def tiny(demonstrate, score, length, new_tokens, pretraining_steps):
    generator = random.Random(1)
    prompts = sorted({"".join(generator.choices(LETTERS, k=length)) for _ in range(6400)})
    return {
        "model": copy.deepcopy(pretrained(demonstrate, length, pretraining_steps)),
        "tokenizer": tokenizer(),
        "data": prompts,
        "reward": lambda prompts, completions: list(map(score, prompts, completions)),
        "max_new_tokens": new_tokens,
        "precision": "fp32",
    }


def noisy(answer, share):
    """Demonstrate `answer`, with a share of its letters replaced at random."""
    return lambda prompt, generator: "".join(
        generator.choice(LETTERS) if generator.random() < share else x for x in answer(prompt)
    )


def exact(answer):
    return lambda prompt, completion: float(completion == "".join(answer(prompt)))


def enciphered_share(prompt, completion):
    return sum(CIPHER[a] == b for a, b in zip(prompt, completion, strict=False)) / len(prompt)


def chain(prompt, generator):
    for _ in range(10):
        prompt += generator.choices(LETTERS, CHAIN[prompt[-1]])[0]
    return prompt[-10:]


def good_share(prompt, completion):
    return sum(pair in GOOD_PAIRS for pair in pairwise(prompt[-1] + completion)) / 10


def running_maximum(prompt):
    return accumulate(prompt, max)


def reviews():
    shared = {x: REVIEWS[x] for x in ("model", "data", "eval_data", "reward", "max_new_tokens")}
    return shared | {"eval_every": 1, "eval_samples": 2}


def addition():
    question = "Calculate {} + {}. Give only the result.".format
    pairs = [(a, b) for a in range(10, 100) for b in range(2, a)]
    return {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": [{"prompt": question(a, b), "answer": a + b} for a, b in pairs],
        "chat": True,
        "reward": "math",
        "max_new_tokens": 16,
        "lora_rank": 8,
    }


# A model that copies badly must find a secret substitution of letters.
cipher = partial(tiny, noisy(str, 0.8), enciphered_share, 4, 4, 400)
# A model of a Markov chain is paid for each of 48 pairs of letters, like words of praise.
praise = partial(tiny, chain, good_share, 3, 10, 100)
# A model that is right half of the time is paid for a wholly right answer.
sort = partial(tiny, noisy(sorted, 0.15), exact(sorted), 3, 3, 130)
# The same kind of task, with longer answers.
maximum = partial(tiny, noisy(running_maximum, 0.2), exact(running_maximum), 5, 5, 100)

TASKS = {
    "cipher": Task(cipher, goal=0.5, most_steps=70, batch=32, lr=1e-2),
    "pairs": Task(praise, goal=0.9, most_steps=40, batch=32, lr=1e-2),
    "sort": Task(sort, goal=0.8, most_steps=100, batch=32, lr=1e-3),
    "maximum": Task(maximum, goal=0.8, most_steps=70, batch=32, lr=1e-3),
    "reviews": Task(reviews, goal=0.85, most_steps=16, batch=16, lr=2e-4),
    "addition": Task(addition, goal=0.5, most_steps=24, batch=16, lr=1e-3),
}
