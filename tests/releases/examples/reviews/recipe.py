"""From scored reviews to a model that writes favourable ones, and that plain transformers loads.

    python examples/reviews/recipe.py RATINGS --out runs/reviews

RATINGS has an id, a rating from -4 to 4 and a sentence on each line, between tabs. Such a file is
movieReviewSnippets_GroundTruth.txt, among the resources of github.com/cjhutto/vaderSentiment.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

import transformers

import afterword

MODEL = "distilbert/distilgpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"  # rates, and never trains

LORA = {"lora_rank": 16, "lr": 5e-4}
PAIRS = LORA | {"prompts_per_step": 16, "epochs": 1, "lr_schedule": "linear", "eval_every": 1000}
SAMPLING = {"max_new_tokens": 16}
RL = LORA | SAMPLING | {"prompts_per_step": 4, "group_size": 8, "kl_coef": 0.05}
VALIDATION = {"eval_every": 4}


def make_data(ratings, folder, held_out):
    """Write pairs from the reviews with a strong opinion, and prompts from the lukewarm ones."""
    rows = [line.split("\t") for line in ratings.read_text(encoding="utf-8").split("\n") if line]
    random.Random(0).shuffle(rows)
    good, bad, openings = defaultdict(list), defaultdict(list), {}
    for _, rating, text in rows:
        words, rating = text.split(), float(rating)
        if abs(rating) >= 1.5 and 2 <= len(words) <= 20:
            (good if rating > 0 else bad)[words[0]].append(text)
        elif abs(rating) < 1 and len(words) > 3:
            openings[" ".join(words[:3]).lower()] = {"prompt": " ".join(words[:3])}
    # Two reviews that begin alike make a pair. Their common beginning is its prompt.
    pairs = [
        {"chosen": chosen, "rejected": rejected}
        for word in good
        for chosen, rejected in zip(good[word], bad[word], strict=False)
    ]
    random.Random(0).shuffle(pairs)
    prompts = list(openings.values())
    if len(pairs) <= held_out or len(prompts) <= 3 * held_out:
        raise SystemExit(f"{len(pairs)} pairs and {len(prompts)} prompts are too few to hold out.")
    files = {
        "pairs": pairs[held_out:],
        "test_pairs": pairs[:held_out],
        "prompts": prompts[3 * held_out :],
        "validation": prompts[2 * held_out : 3 * held_out],  # chooses the checkpoint
        "test": prompts[: 2 * held_out],  # is used once, at the end
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("ratings", metavar="RATINGS", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/reviews"), help="A new folder.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--classifier", default=CLASSIFIER, help="Its second label is favourable.")
    parser.add_argument("--steps", type=int, default=32, help="Of RL.")
    parser.add_argument("--held-out", type=int, default=128, help="Pairs, and validation prompts.")
    given = parser.parse_args(arguments)
    out, data = given.out, given.out / "data"
    make_data(given.ratings, data, given.held_out)

    afterword.train(
        algorithm="reward_model",
        model=given.model,
        data=data / "pairs.jsonl",
        eval_data=data / "test_pairs.jsonl",
        out=out / "reward-model",
        center_coef=0.01,
        **PAIRS,
    )
    run = afterword.train(
        model=given.model,
        reward=f"model:{out / 'reward-model'}",
        data=data / "prompts.jsonl",
        eval_data=data / "validation.jsonl",
        out=out / "rl",
        steps=given.steps,
        keep_best=True,
        **RL | VALIDATION,
    )
    scores = afterword.evaluate(
        model=run.best,
        against=given.model,
        reward=f"model:{given.classifier}",
        data=data / "test.jsonl",
        save_samples=out / "test_samples.jsonl",
        **SAMPLING,
    )
    (out / "test_scores.json").write_text(json.dumps(scores))
    afterword.export(run.best, out=out / "export", scores=out / "test_scores.json")

    low, high = scores["difference/interval"]
    print(
        f"On {scores['prompts']} new prompts the classifier gives {scores['reward/mean']:.2f}, and "
        f"{scores['against/reward/mean']:.2f} to the base: a gain of {scores['difference']:.2f} "
        f"({low:.2f} to {high:.2f})."
    )
    write = transformers.pipeline("text-generation", str(out / "export"))
    (sample,) = write("The film is", do_sample=False, **SAMPLING)
    print(f"Loaded by transformers, {out / 'export'} writes {sample['generated_text']!r}")


if __name__ == "__main__":
    main()
