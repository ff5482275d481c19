"""Every algorithm with no `--lr`, on a Llama of one layer that is paid for the letters a to d.

Each runs in full and under LoRA of ranks 2 and 64, in float32 and bfloat16, on the
fast and the plain path. A run has improved if the 95% interval of its held-out gain is above 0.
The control of each algorithm learns from a signal that is random. Recorded runs are not made again.
"""

import argparse
import itertools
import random
import string
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import afterword
from afterword.methods.registry import ALGORITHMS
from benchmarks.common import record, recorded

LETTERS, PAID, LENGTH = string.ascii_lowercase, "abcd", 2
WAYS = list(itertools.product([0, 2, 64], ["fp32", "bf16"], [True, False]))
QUIET = {"quiet": True, "report": False, "trackers": "none", "checkpoint_every": 0}


def save_model(folder, seed, is_teacher=False):
    """Save a model with transformers' own initial weights, or a teacher that prefers a to d."""
    vocabulary = {token: index for index, token in enumerate([*LETTERS, " ", "\n", "<eos>"])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token=" "))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    tokens = {"vocab_size": len(vocabulary), "bos_token_id": None, "eos_token_id": 28}
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=1, **sizes, **tokens)
    )
    if is_teacher:
        model.model.embed_tokens.weight.data[:, 0] = 1
        model.lm_head.weight.data[: len(PAID), 0] = 0.6
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def share(text):
    return sum(letter in PAID for letter in text) / LENGTH


def paid(completions):
    return list(map(share, completions))


def words(generator, count, length, letters=LETTERS):
    return ["".join(generator.choices(letters, k=length)) for _ in range(count)]


def task(algorithm, folder, seed, is_control):
    """Return an algorithm's data and signal. Held-out prompts are longer than any in training."""
    generator = random.Random(seed)
    prompts, letters = words(generator, 600, 3), LETTERS if is_control else PAID
    good, plain = (words(generator, 600, LENGTH, x) for x in (letters, LETTERS))
    reward = (lambda completions: [generator.random() for _ in completions]) if is_control else paid
    online = {"data": prompts, "max_new_tokens": LENGTH, "prompts_per_step": 1, "group_size": 12}
    if algorithm == "sft":
        rows = [{"prompt": x, "completion": y} for x, y in zip(prompts, good, strict=True)]
    elif algorithm == "ilql":
        scored = zip(prompts, plain, reward(plain), strict=True)
        rows = [{"prompt": x, "completion": y, "reward": score} for x, y, score in scored]
    elif algorithm in ("dpo", "reward_model"):
        rows = pairs(prompts, good, plain)
    elif algorithm == "distill":
        return online | {"teacher": save_model(folder / "teacher", 100 + seed, not is_control)}
    elif algorithm == "memory":
        data = {"data": episodes(prompts, good), "reward": reward, "max_new_tokens": LENGTH}
        return data | {"prompts_per_step": 2}
    else:
        return online | {"reward": reward}
    return {"data": rows, "prompts_per_step": 12}


def pairs(prompts, good, plain):
    rows = zip(prompts, good, plain, strict=True)
    return [{"prompt": x, "chosen": y, "rejected": z} for x, y, z in rows if y != z]


def episodes(prompts, answers):
    return [
        {"query": x, "answer": "z", "interactions": [{"query": "q", "answer": y}]}
        for x, y in zip(prompts, answers, strict=True)
    ]


def held_out_scores(algorithm, base, settings):
    """Train, and return the held-out score before and after, and the least gain in its interval."""
    generator = random.Random("held out")
    prompts, good, plain = (words(generator, 128, *x) for x in ([4], [LENGTH, PAID], [LENGTH]))
    if algorithm in ("dpo", "reward_model"):
        held_out = {"eval_data": pairs(prompts, good, plain), "eval_every": settings["steps"]}
        run = afterword.train(**settings, **held_out)
        before, after = run.evaluations
        least = after["accuracy/interval"][0] - before["accuracy"]
        return run, before["accuracy"], after["accuracy"], least
    run = afterword.train(**settings)
    scoring = {"model": run.folder, "reward": paid, "max_new_tokens": LENGTH}
    if algorithm == "memory":  # a new memory changes nothing, so the base is its start
        start = afterword.evaluate(**scoring | {"model": base}, data=["q"] * 32, samples=32)
        end = afterword.evaluate(**scoring, data=episodes(prompts, good) * 4)
        least = end["reward/interval"][0] - start["reward/mean"]
        return run, start["reward/mean"], end["reward/mean"], least
    result = afterword.evaluate(**scoring, against=base, data=prompts[:24], samples=16)
    least = result["difference/interval"][0]
    return run, result["against/reward/mean"], result["reward/mean"], least


def experiment(case):
    algorithm, seed, began = case["algorithm"], case["seed"], time.process_time()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        base = save_model(folder / "base", seed)
        settings = {name: value for name, value in case.items() if name != "control"}
        settings |= task(algorithm, folder, seed, case["control"]) | QUIET
        settings |= {"model": base, "out": folder / "run"}
        try:
            run, before, after, least = held_out_scores(algorithm, base, settings)
        except afterword.RunError as error:
            return {"died": str(error), "improved": False}
    return {
        "before": round(before, 3),
        "after": round(after, 3),
        "improved": least > 0,
        "last_lr": float(f"{run.metrics['lr']:.2g}"),
        "seconds": round(time.process_time() - began, 1),
    }


def cases(algorithms, seeds, steps):
    """Yield the runs, so that every algorithm and way is met early."""
    names = ("lora_rank", "precision", "fast_path")
    for seed in seeds:
        for way, is_control in [*((way, False) for way in WAYS), (WAYS[0], True)]:
            for algorithm in algorithms:
                given = dict(zip(names, way, strict=True)) | {"steps": steps}
                yield {"algorithm": algorithm, **given, "seed": seed, "control": is_control}


def longest(results):
    """Keep each case's longest run."""
    names = ("algorithm", "lora_rank", "precision", "fast_path", "seed", "control")
    by_length = sorted(results, key=lambda result: result["steps"])
    return list({tuple(x[name] for name in names): x for x in by_length}.values())


def table(results):
    yield "| Algorithm | Improved | Died | Before | In full | Rank 2 | Rank 64 | Control |"
    yield "|---|---|---|---|---|---|---|---|"
    for algorithm in ALGORITHMS:
        own = [x for x in results if x["algorithm"] == algorithm]
        real = [x for x in own if not x["control"]]
        ranks = [[x for x in real if x["lora_rank"] == rank] for rank in (0, 2, 64)]
        spans = [span(x) for x in (*ranks, [x for x in own if x["control"]])]
        counts = f"{sum(x['improved'] for x in real)} of {len(real)}", sum("died" in x for x in own)
        before = f"{median([x['before'] for x in own if 'before' in x] or [0]):.2f}"
        yield "| " + " | ".join(map(str, [f"`{algorithm}`", *counts, before, *spans])) + " |"


def span(results):
    scores = [x["after"] for x in results if "after" in x]
    return f"{min(scores):.2f}-{max(scores):.2f}" if scores else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=300)
    given = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for case in cases(given.algorithms, given.seeds, given.steps):
        if not any(case.items() <= result.items() for result in recorded("defaults_tiny")):
            record("defaults_tiny", case | experiment(case))
    print(*table(longest(recorded("defaults_tiny"))), sep="\n")


if __name__ == "__main__":
    main()
