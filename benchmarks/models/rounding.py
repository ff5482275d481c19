"""What a bfloat16 export keeps of a small update: `python -m benchmarks.models.rounding FOLDER`.

It trains SmolLM2, whose files are bfloat16, on sums in FOLDER/run, unless that is done. A number
after FOLDER replaces the learning rate.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers

import afterword
from benchmarks.common import record

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUN = {"algorithm": "sft", "steps": 8, "prompts_per_step": 12, "lr": 5e-5, "chat": True}
HELD_OUT = 16  # rows whose log-probs are compared


def read(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def trained(folder):
    """Teach the model to answer a sum with its number alone. Returns the run's folder."""
    if not (folder / "run/model").exists():
        subprocess.run([sys.executable, "examples/addition/make_data.py", folder], check=True)
        rows = read(folder / "train.jsonl")[: RUN["steps"] * RUN["prompts_per_step"]]
        data = [{"prompt": x["prompt"], "completion": str(x["answer"])} for x in rows]
        quiet = {"report": False, "trackers": "none", "checkpoint_every": 0}
        afterword.train(model=BASE, data=data, out=folder / "run", resume=True, **RUN, **quiet)
    return folder / "run"


@torch.no_grad()
def logprobs(model, tokenizer, rows):
    """The log-probs of the right answers' tokens, with their ends of turn, in float32."""
    found = []
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        reply = [*tokenizer.encode(str(row["answer"])), tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
        found.append(logits.log_softmax(-1)[range(len(reply)), reply])
    return torch.cat(found).double()


def main(folder):
    run, rows = trained(folder), read(folder / "test.jsonl")[:HELD_OUT]
    if not (folder / "bf16").exists():
        afterword.export(run, out=folder / "bf16", save_precision="bf16")
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)

    def measured(name, dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        for weight in model.parameters():
            weight.data = weight.data.float()
        return logprobs(model, tokenizer, rows)

    start = measured(BASE, torch.float32)
    change = measured(run / "model", torch.float32) - start
    for rounding, name in {"stochastic": folder / "bf16", "nearest": run / "model"}.items():
        saved = measured(name, torch.bfloat16) - start
        kept = saved @ change / (change @ change)
        noise = (saved - kept * change).norm() / change.norm()
        figures = {"kept": kept.item(), "noise": noise.item(), "mean_change": change.mean().item()}
        record("rounding", {"rounding": rounding, **RUN, **figures})


if __name__ == "__main__":
    RUN["lr"] = float(sys.argv[2]) if sys.argv[2:] else RUN["lr"]
    main(Path(sys.argv[1]))
