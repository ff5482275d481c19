"""Teach a tiny model to recall a fact through its memory, by reward alone."""

import json
import random
from pathlib import Path
from typing import Any

import transformers
from rich.console import Console
from rich.table import Table
from tokenizers import Tokenizer, models, pre_tokenizers

import afterword
from afterword.runs.folder import RunFolder

KEYS = ["hat", "car", "door", "kite"]
VALUES = ["red", "blue", "green", "black", "white", "pink", "gold", "grey"]
FILLERS = ["hello there", "nice weather", "thank you", "good morning"]
SETTINGS: dict[str, Any] = {
    "memory": True,
    "memory_slots": 8,
    "reward": "exact",
    "prompts_per_step": 128,
    "max_new_tokens": 3,
    "max_batch_tokens": 4096,
    "precision": "fp32",  # a model this small gains nothing from bfloat16
    "checkpoint_every": 0,
}


def episode(generator: random.Random, fillers: int, truthful: bool = True) -> dict[str, Any]:
    """Make an episode: a fact, some small talk, and the question. Only the question is scored."""
    key, value = generator.choice(KEYS), generator.choice(VALUES)
    turns: list[dict[str, Any]] = [
        {"query": generator.choice(FILLERS), "answer": "ok", "scored": False}
        for _ in range(fillers)
    ]
    if not truthful:  # these teach the form of every turn, and nothing about recall
        fact = f"set {generator.choice(KEYS)} {generator.choice(VALUES)}"
        turns.append({"query": fact, "answer": "ok", "scored": False})
    question = {"query": f"get {key}", "answer": value if truthful else generator.choice(VALUES)}
    return {"query": f"set {key} {value}", "answer": "ok", "interactions": [*turns, question]}


def new_model(seed: int) -> dict[str, Any]:
    """Build an untrained Llama of two layers, and a tokenizer with one token for each word."""
    words = ["<eos>", "<unk>", "<answer>", "set", "get", "ok", *KEYS, *VALUES]
    vocabulary = {word: i for i, word in enumerate([*words, *" ".join(FILLERS).split()])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<eos>",
        unk_token="<unk>",
        chat_template="{{ messages[-1].content }} <answer>",
    )
    config = transformers.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=4,
        initializer_range=0.2,  # RL leaves the head alone, so its words must start well apart
        vocab_size=len(vocabulary),
        bos_token_id=None,
        eos_token_id=vocabulary["<eos>"],
    )
    transformers.set_seed(seed)
    return {"model": transformers.LlamaForCausalLM(config), "tokenizer": tokenizer}


def train(folder: Path, seed: int) -> None:
    generator = random.Random(seed)

    def episodes(count: int, fillers: range, truthful: bool = True) -> list[dict[str, Any]]:
        return [episode(generator, generator.choice(fillers), truthful) for _ in range(count)]

    form = {"method": "supervised", "data": episodes(2560, range(1, 2), truthful=False)}
    rl = {"lr": 1e-3, "epochs": 20}
    stages = [
        form | {"epochs": 5, "lr": {"model": 3e-3}},
        rl
        | {"data": episodes(2560, range(1)), "eval_data": episodes(256, range(1)), "stop_at": 0.9},
        rl | {"data": episodes(2560, range(1, 5)), "stop_at": 0.99},
    ]
    held_out = episodes(256, range(2, 5))
    afterword.train(
        **new_model(seed), **SETTINGS, stages=stages, eval_data=held_out, out=folder, seed=seed
    )
    lines = [json.dumps(row) + "\n" for row in episodes(2000, range(2, 5))]
    (folder / "test.jsonl").write_text("".join(lines), encoding="utf-8")


def recall(folder: Path, control: Any) -> dict[str, Any]:
    """Evaluate the run on its test episodes, with the memory intact, wiped or shuffled."""
    test: dict[str, Any] = {"model": folder, "data": folder / "test.jsonl", "reward": "exact"}
    return afterword.evaluate(**test, memory_control=control, temperature=0, max_new_tokens=3)


def run(folder: Path, seed: int) -> None:
    train(folder, seed)
    before = [line for line in RunFolder(folder).read("evals") if line["stage"] == 1][-1]
    scores = Table("Held-out recall, 2 to 4 turns after the fact", "")
    scores.add_row("Chance", f"{1 / len(VALUES):.1%}")
    scores.add_row("Before RL", f"{before['reward/mean']:.1%}")
    results = {control: recall(folder, control) for control in ("intact", "wiped", "shuffled")}
    for control, result in results.items():
        scores.add_row(f"After RL, memory {control}", f"{result['reward/mean']:.1%}")
    scores.add_row("Shuffled: gives the other's fact", f"{results['shuffled']['donor/match']:.1%}")
    model, talk = afterword.MemoryModel(folder, temperature=0), Table("You", "The model")
    state = model.reset()
    for query in ("set kite gold", *FILLERS[:2]):  # as in training, where these answers are given
        state = model.write(query, "ok", state)
        talk.add_row(query, "ok (given)")
    talk.add_row("get kite", model.reply("get kite", state)[0])
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(talk, scores)
    console.print(f"Try it: afterword chat --model {folder}", soft_wrap=True)
