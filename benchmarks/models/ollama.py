"""Score an export through the real Ollama: `python -m benchmarks.models.ollama FOLDER`.

It takes the run of `benchmarks.models.rounding`, and needs `ollama` on the PATH.
"""

import sys
from pathlib import Path

from ollama_server import Ollama

import afterword
from benchmarks.common import record, recorded
from benchmarks.models.rounding import read, trained

PROMPTS = 100
FORMS = {"16-bit": [], "q8_0": ["--quantize", "q8_0"], "q4_K_M": ["--quantize", "q4_K_M"]}


def main(folder):
    run, export = trained(folder), folder / "ollama-export"
    if not export.exists():
        afterword.export(run, out=export, ollama=True)
    rows = read(folder / "test.jsonl")[:PROMPTS]
    given = {"data": rows, "reward": "exact", "chat": True, "temperature": 0, "max_new_tokens": 6}
    done = {line["form"] for line in recorded("ollama")}

    def score(form, **model):
        scores = afterword.evaluate(save_samples=folder / f"{form}.jsonl", **model, **given)
        files = (folder / f"{name}.jsonl" for name in ("own", form))
        same = sum(
            a["completion"] == b["completion"] for a, b in zip(*map(read, files), strict=True)
        )
        kept = {name: scores[name] for name in ("reward/mean", "reward/interval", "prompts")}
        record("ollama", {"form": form, **kept, "same_replies": same})

    if "own" not in done:
        score("own", model=run, precision="fp32")
    with Ollama(folder) as ollama:
        for form in (x for x in FORMS if x not in done):
            ollama.create(form, export, *FORMS[form])
            score(form, model=form, url=f"{ollama.url}/v1")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
