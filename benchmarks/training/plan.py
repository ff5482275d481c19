"""The plan's peak against the measured one, on a CPU: `python -m benchmarks.training.plan`.

Each job trains, and writes a checkpoint and its model, in a process whose largest resident
size is the measured peak. Random weights hardly ever draw EOS, so completions have full length.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import tokenizers
import torch
import transformers

import afterword
from benchmarks.common import record, recorded


def shape(kind, width, layers, vocabulary, inner=3, **options):
    heads = width // 64
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    if kind != "gpt2":
        sizes |= {"intermediate_size": inner * width, "num_key_value_heads": heads // 2}
        sizes |= {"head_dim": 64, "max_position_embeddings": 8192}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    return {"model_type": kind, "vocab_size": vocabulary} | sizes | tokens | options


MODELS = {
    "deep-15m": shape("llama", 256, 16, 4096),
    "gpt2-45m": shape("gpt2", 512, 6, 50_257),
    "qwen3-100m": shape("qwen3", 768, 12, 16_384, tie_word_embeddings=True),
    "llama-440m": shape("llama", 1536, 14, 16_384, inner=4, tie_word_embeddings=True),
    "qwen2-30m": shape("qwen2", 384, 10, 32_000, tie_word_embeddings=True),
    "mistral-200m": shape("mistral", 1024, 14, 16_384),
}
WORDS = ["the", "film", "was", "not", "good", "and", "we", "left"]  # a token each


class Job(NamedTuple):
    model: str
    prompt: int  # tokens
    reply: int
    settings: dict


def batch(algorithm, prompts, group=None, **settings):
    sizes = {"prompts_per_step": prompts} | ({"group_size": group} if group else {})
    return {"algorithm": algorithm} | sizes | settings


BF16 = {"precision": "bf16"}
LORA = {"lora_rank": 16}
JOBS = {
    "grpo": Job("qwen3-100m", 16, 16, batch("grpo", 2, 4)),
    "sft-long": Job("deep-15m", 1500, 1500, batch("sft", 1)),
    "dapo-lora": Job("llama-440m", 12, 6, batch("dapo", 1, 4, frozen_precision="bf16") | LORA),
    "klpo": Job("gpt2-45m", 16, 48, batch("klpo", 4, 4) | BF16),
    "dpo-lora": Job("deep-15m", 200, 250, batch("dpo", 4) | LORA | BF16),
    "ilql": Job("gpt2-45m", 16, 48, batch("ilql", 6, head_width=256, ilql_variant="paper")),
    "dapo-distilgpt2": Job("distilbert/distilgpt2", 8, 24, batch("dapo", 8, 8) | BF16),
    "klpo-12-steps": Job("gpt2-45m", 16, 48, batch("klpo", 4, 4, steps=12) | BF16),
    "ppo": Job("qwen2-30m", 64, 96, batch("ppo", 4, 4, update_epochs=1) | BF16),
    "distill": Job("qwen2-30m", 32, 64, batch("distill", 4, 2)),
    "sft-checkpointed": Job("qwen2-30m", 1800, 200, batch("sft", 1, activation_checkpointing=True)),
    "sft-smollm2": Job(
        "HuggingFaceTB/SmolLM2-135M-Instruct", 40, 40, batch("sft", 2) | LORA | BF16
    ),
    "rloo-nf4": Job("mistral-200m", 48, 4, batch("rloo", 2, 2, frozen_precision="nf4") | LORA),
}


def saved(name, folder):
    """Write a random model in bfloat16, as most are published, with a tokenizer of numbers."""
    if name not in MODELS:
        return name
    if not (path := Path(folder, name)).exists():
        config = transformers.AutoConfig.for_model(**MODELS[name])
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(path)
        words = {"<pad>": 0, "<eos>": 1} | {str(n): n for n in range(2, config.vocab_size)}
        core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
        core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="<eos>", pad_token="<pad>"
        ).save_pretrained(path)
    return str(path)


def checksum(completions):
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def settings_of(job, folder):
    draw, algorithm, model = random.Random(0), job.settings["algorithm"], saved(job.model, folder)

    def text(tokens):
        words = range(2, 4096) if job.model in MODELS else WORDS
        return "".join(f" {word}" for word in draw.choices(words, k=tokens))

    settings = {"model": model, "steps": 2, "device": "cpu", "precision": "fp32"} | job.settings
    rows = [{"prompt": text(job.prompt)} for _ in range(16)]
    if algorithm in ("sft", "ilql"):
        rows = [x | {"completion": text(job.reply), "reward": draw.random()} for x in rows]
    elif algorithm in ("dpo", "reward_model"):
        rows = [x | {"chosen": text(job.reply), "rejected": text(job.reply)} for x in rows]
    else:
        settings["max_new_tokens"] = job.reply
        settings |= {"teacher": model} if algorithm == "distill" else {"reward": checksum}
    return settings | {"data": rows}


def peak_gb():
    """Read this process's largest resident size. That of `getrusage` includes its parent's."""
    status = Path("/proc/self/status").read_text()
    return round(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9, 3)


def measure(name, folder):
    """Run a job, and print the peak so far at each of its stages."""
    stages = {"imported": peak_gb()}

    class Meter(afterword.Callback):
        def on_start(self, run):
            stages["loaded"] = peak_gb()

        def on_batch(self, run, trajectories):
            stages[f"batch {run.step}"] = peak_gb()

        def on_step(self, run, metrics):
            stages[f"step {run.step}"] = peak_gb()

    with tempfile.TemporaryDirectory() as out:
        afterword.train(**settings_of(JOBS[name], folder), out=out, quiet=True, callbacks=[Meter()])
    print(json.dumps(stages | {"exported": peak_gb()}))


def compare(name, folder, reuse):
    job = JOBS[name]
    plan = afterword.train(**settings_of(job, folder), dry_run=True, quiet=True)
    command = [sys.executable, "-m", __spec__.name, "--measure", name, "--folder", folder]
    if reuse:
        stages = {x["job"]: x["stages"] for x in recorded("plan")}[name]
    else:
        stages = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    planned, measured = plan["peak_gb"], stages["exported"]
    figures = {
        "planned_gb": planned,
        "measured_gb": measured,
        "ratio": round(planned / measured, 3),
    }
    parts = {"plan": plan["memory_gb"], "stages": stages}
    record("plan", {"job": name} | figures | job._asdict() | parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--folder", help="where the models are kept; by default, not at all")
    parser.add_argument("--reuse", action="store_true", help="plan anew, but keep the measurements")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        measure(given.measure, given.folder)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            for name in given.jobs:
                compare(name, given.folder or temporary, given.reuse)
