"""Both sides' steps on a GPU, on models with random weights, so that no network is needed."""

import random
import time
from pathlib import Path

import tokenizers
import torch
import transformers

import afterword
from benchmarks.common import train
from benchmarks.speed.gpu_fallbacks import fallbacks
from benchmarks.speed.workloads import checksum

MODELS = {
    "qwen3-0.6b": transformers.Qwen3Config(
        vocab_size=151_936,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    ),
    "qwen2.5-1.5b": transformers.Qwen2Config(
        vocab_size=151_936,
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=28,
        num_attention_heads=12,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ),
    # Only to see that the benchmarks run, where there is no GPU.
    "tiny": transformers.Qwen3Config(
        vocab_size=1024,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        tie_word_embeddings=True,
    ),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRECISION = "bf16" if DEVICE == "cuda" and torch.cuda.is_bf16_supported(False) else "fp32"
SHAPE = {"prompts_per_step": 8, "group_size": 8, "max_new_tokens": 256}
TINY_SHAPE = {"prompts_per_step": 4, "group_size": 8, "max_new_tokens": 8}
PROMPT_TOKENS = 128


def task(model, dtype=torch.float32):
    """Random weights hardly ever draw EOS, so every completion has its full length."""
    config = MODELS[model]
    words = {str(n): n for n in range(config.vocab_size)} | {"<pad>": 0, "<eos>": 1}
    del words["0"], words["1"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", pad_token="<pad>"
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    draw = random.Random(0)
    prompts = [draw.choices(range(2, config.vocab_size), k=PROMPT_TOKENS) for _ in range(64)]
    data = [{"prompt": " ".join(map(str, ids))} for ids in prompts]
    shape = TINY_SHAPE if model == "tiny" else SHAPE
    return shape | {"model": network, "tokenizer": tokenizer, "data": data, "reward": checksum}


def peak():
    return torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else 0


def ours(report, model, lora_rank):
    """Each report lists what has fallen back to a slower path so far."""

    class Timer(afterword.Callback):
        def on_step(self, run, metrics):
            report(
                seconds=metrics["time/step"],
                sampling=metrics["time/sample"],
                tokens=metrics["tokens/sampled"],
                gap=metrics["mismatch/mean"],
                gpu_gib=peak(),
                fallbacks=messages,
            )

    settings = {"steps": 1000, "lr": 1e-6, "precision": PRECISION, "lora_rank": lora_rank}
    with fallbacks() as messages:
        train(**task(model), **settings, device=DEVICE, callbacks=[Timer()])


def trl(report, model, lora_rank, weights, micro_batch, continuous):
    import peft

    from benchmarks.speed import peer

    job, marks = task(model, getattr(torch, weights)), {}

    def reward(completions, completion_ids, **_):
        marks.update(sampled=time.perf_counter(), tokens=sum(map(len, completion_ids)))
        return checksum(completions)

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.began = time.perf_counter()

        def on_step_end(self, *_, **__):
            torch.get_device_module(DEVICE).synchronize()
            seconds, sampling = time.perf_counter() - self.began, marks["sampled"] - self.began
            report(seconds=seconds, sampling=sampling, tokens=marks["tokens"], gpu_gib=peak())

    if lora_rank:
        config = peft.LoraConfig(r=lora_rank, target_modules="all-linear", task_type="CAUSAL_LM")
        job["model"] = peft.get_peft_model(job["model"], config)
    peer.train(
        job | {"reward": reward}, PRECISION, micro_batch, continuous, Timer(), max_steps=1000
    )


def profiled(report, side, file, **settings):
    """Run a side's steps, and write a table of where the second one's time went."""
    kind = getattr(torch.profiler.ProfilerActivity, DEVICE.upper())
    profiler, steps = torch.profiler.profile(activities=[kind]), []

    def on_step(**result):
        steps.append(result)
        if len(steps) == 2:
            profiler.stop()
            table = profiler.key_averages().table(f"self_{DEVICE}_time_total", row_limit=60)
            Path(file).write_text(table)
        report(**result)
        if len(steps) == 1:
            profiler.start()

    {"ours": ours, "trl": trl}[side](on_step, **settings)
