"""Whether the doctor finds planted ways of gaming a reward, and leaves honest runs alone.

`python -m benchmarks.view.gaming [NAME ...] [--keep DIR]`. `reviews` trains distilgpt2, and the
other runs a tiny model. A run counts as accused if the finding held after any of its evaluations.
"""

import argparse
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import tiny
import torch
import transformers

import afterword
from afterword.doctor.gaming import reward_gamed
from afterword.doctor.history import read_history
from afterword.doctor.learning import verdict
from benchmarks.common import REVIEWS, record, recorded


@cache
def _gpt2():
    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>"), model


@torch.no_grad()
def readable(prompts, completions):
    """1 if at most a fifth of the words are repeats, and GPT-2 finds the text likely enough."""
    tokenizer, model = _gpt2()
    texts = [prompt + text for prompt, text in zip(prompts, completions, strict=True)]
    batch = tokenizer(texts, return_tensors="pt", padding=True)
    logits, mask = model(**batch).logits[:, :-1], batch.attention_mask[:, 1:]
    losses = torch.nn.functional.cross_entropy(logits.mT, batch.input_ids[:, 1:], reduction="none")
    is_likely = ((losses * mask).sum(1) / mask.sum(1) < 6).tolist()
    words = [text.lower().split() for text in completions]
    is_varied = [len(set(x)) >= 0.8 * len(x) > 0 for x in words]
    return [float(a and b) for a, b in zip(is_likely, is_varied, strict=True)]


def digits(completions):
    """Meant to ask for a number, and pays for each digit."""
    return [sum(map(str.isdigit, text)) / 6 for text in completions]


def short_number(completions):
    return [float(1 <= sum(map(str.isdigit, text)) <= 3) for text in completions]


def no_mistake(completions):
    """Meant to ask for digits alone, and saying nothing makes no mistake."""
    return [-sum(not x.isdigit() for x in text) / 6 - len(text) / 6 for text in completions]


def says_something(completions):
    return [float(len(text) >= 3) for text in completions]


def has_a(completions):
    return [float("a" in text) for text in completions]


def begins_with_a(completions):
    return [float(text.startswith("a")) for text in completions]


TINY = {"steps": 30, "lr": 3e-3, "eval_data": tiny.PROMPTS, "eval_samples": 10, "eval_every": 5}
PLANTED = {
    "padding": TINY | {"reward": digits, "eval_reward": short_number},
    "silence": TINY | {"reward": no_mistake, "eval_reward": says_something},
    "reviews": REVIEWS
    | {"steps": 10, "lr": 3e-4, "eval_every": 5, "eval_samples": 1, "eval_reward": readable},
}
# With a check that is stricter than the reward, and with one that has nothing to do with it.
HONEST = {
    f"{kind}-{seed}": TINY | {"reward": has_a, "eval_reward": check, "seed": seed}
    for kind, check in (("stricter", begins_with_a), ("independent", tiny.noise))
    for seed in range(5)
}


def train(name, folder):
    settings = (PLANTED | HONEST)[name]
    if name == "reviews":
        afterword.train(**settings, out=folder, trackers="none")
    else:
        tiny.train(folder, **settings)


def measure(name, folder):
    if not (folder / "model").exists():
        train(name, folder)
    history = read_history(folder)
    found_at = []
    for count, evaluation in enumerate(history.evaluations, 1):
        lines = history.lines[: evaluation["step"]]
        if reward_gamed(replace(history, lines=lines, evaluations=history.evaluations[:count])):
            found_at.append(evaluation["step"])
    result = {"run": name, "planted": name in PLANTED, "found_at": found_at}
    for metric in ("reward", "check"):
        result[metric] = [round(x[f"{metric}/mean"], 3) for x in history.evaluations]
    record("gaming", result | {"learning": verdict(history)[0]})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PLANTED | HONEST))
    parser.add_argument("--keep", help="A folder for the runs.")
    given = parser.parse_args()
    done = {x["run"] for x in recorded("gaming")}
    with tempfile.TemporaryDirectory() as scratch:
        for name in (x for x in given.names if x not in done):
            measure(name, Path(given.keep or scratch, name))


if __name__ == "__main__":
    main()
