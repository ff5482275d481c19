"""The memory that a LoRA run takes for each frozen weight, on a random Llama of about 1B.

A figure is the process's peak resident memory, mapped files included, less what it held after the
same run on a tiny model. The vocabulary is of bytes, so the embeddings count for nothing. Under
torchrun the model is sharded, and each process reports its own figures. It needs Linux.
"""

import argparse
import os
import shutil
import time
from pathlib import Path

import psutil
import torch
import transformers

import afterword
from benchmarks.common import record

RUN = {"data": ["a"], "steps": 1, "prompts_per_step": 2, "group_size": 2, "max_new_tokens": 2}
RUN |= {"device": "cpu", "checkpoint_every": 1, "quiet": True, "report": False, "trackers": "none"}


class Peaks(afterword.Callback):
    """The most resident memory in each part of a run, in bytes."""

    def __init__(self):
        self.found = {}
        self.note("before")
        self.found["before"] = psutil.Process().memory_info().rss

    def note(self, part):
        status = dict(x.split(":", 1) for x in Path("/proc/self/status").read_text().splitlines())
        self.found[part] = 1024 * int(status["VmHWM"].split()[0])
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh

    def on_start(self, run):
        self.note("loading")

    def on_step(self, run, metrics):
        self.note("step")

    def on_end(self, run):
        self.note("saving")


def first_is_best(completions):
    return [float(index % 2 == 0) for index in range(len(completions))]


def write_model(folder, width, layers):
    """Save a random bfloat16 model, unless it is there. Returns its layers' number of weights."""
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 256}
    config = transformers.LlamaConfig(vocab_size=384, **sizes, **heads)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if not folder.exists():
        for weight in model.to_empty(device="cpu").parameters():
            is_norm = weight.ndim == 1
            weight.data.copy_(1 if is_norm else 0.04 * torch.rand(weight.shape) - 0.02)
        model.save_pretrained(folder)
        transformers.ByT5Tokenizer().save_pretrained(folder)
    return sum(weight.numel() for weight in model.model.layers.parameters())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the models and the runs")
    parser.add_argument("precision", nargs="?", help="leave it out to write the models, first")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--matmuls", default="bf16", choices=["bf16", "fp32"])
    parser.add_argument("--lora-rank", type=int, default=8, help="0 trains every weight")
    given = parser.parse_args()
    tiny, large = given.folder / "tiny", given.folder / f"{given.layers}-layers"
    write_model(tiny, 256, 1)
    weights = write_model(large, 2048, given.layers)
    if not given.precision:
        return
    processes = int(os.environ.get("WORLD_SIZE", 1))
    varied = {"frozen_precision": given.precision, "precision": given.matmuls}
    varied |= {"lora_rank": given.lora_rank}
    settings = RUN | varied | {"reward": first_is_best}
    if processes > 1:
        torch.distributed.init_process_group("gloo")
        settings |= {"shard": True, "gather_for_sampling": False}
    out = given.folder / f"runs-{os.environ.get('TORCHELASTIC_RUN_ID', os.getpid())}"
    afterword.train(model=tiny, out=out / "tiny", **settings)
    peaks, start = Peaks(), time.process_time()
    afterword.train(model=large, out=out / "large", callbacks=[peaks], **settings)
    before = peaks.found.pop("before")
    result = varied | {"weights": weights, "processes": processes}
    result |= {part: round((peak - before) / weights, 2) for part, peak in peaks.found.items()}
    record("frozen_weights", result | {"cpu_seconds": round(time.process_time() - start)})
    if processes > 1:
        torch.distributed.barrier()
    shutil.rmtree(out, ignore_errors=True)


if __name__ == "__main__":
    main()
