"""Train every method on two commits, and say whether weights and logs are the same, bit for bit.

    python -m benchmarks.compare_commits OLD [NEW]

NEW is by default the working tree. A change that should not alter the mathematics must pass.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def train_all(folder):
    import small_runs
    import tiny
    import torch

    import afterword

    torch.set_num_threads(1)
    for name in small_runs.METHODS:
        small_runs.train(name, folder / name)
        model = tiny.model("qwen3", head_dim=32)  # wide enough for every CPU kernel
        small_runs.train(name, folder / f"{name}-kernels", model=model)
    for name in ("grpo", "klpo", "ilql"):
        model = tiny.model("qwen2", head_dim=32)
        small_runs.train(name, folder / f"{name}-bf16", model=model, precision="bf16")
    small_runs.train("ppo", folder / "ppo-plain", fast_path=False)
    small_runs.train("grpo", folder / "grpo-gpt2", model=tiny.model("gpt2"))
    start = {"model": tiny.model(), "tokenizer": tiny.tokenizer(), "device": "cpu", "steps": 2}
    prompting = {"data": tiny.PROMPTS, "reward": tiny.noise, "max_new_tokens": 6}
    store = afterword.collect(out=folder.with_suffix(".store"), **start, **prompting, quiet=True)
    tiny.train(folder / "store", rollouts=store, **dict.fromkeys(prompting))


def source_of(commit, folder):
    if commit is None:
        return ROOT / "src"
    archive = subprocess.run(
        ["git", "archive", commit, "src"], cwd=ROOT, check=True, capture_output=True
    )
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


def differences(old, new):
    import small_runs

    weights, logs = (list(map(read, (old, new))) for read in (small_runs.weights, small_runs.logs))
    assert weights[0] and logs[0]["metrics.jsonl"]
    raw = [{name: x.numpy().tobytes() for name, x in side.items()} for side in weights]
    return [
        name
        for before, after in (raw, logs)
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, side) for side in ("old", "new")]
        children = [
            subprocess.Popen(
                [sys.executable, "-m", "benchmarks.compare_commits", "--train", folder],
                cwd=ROOT,  # so that both commits get the same tiny runs
                env=os.environ | {"PYTHONPATH": str(source_of(commit, folder.with_suffix(".git")))},
            )
            for commit, folder in zip((given.old, given.new), folders, strict=True)
        ]
        if any([child.wait() for child in children]):  # noqa: C419 - wait for both
            sys.exit("Training failed.")
        runs = sorted(run.name for run in folders[0].iterdir())
        found = {run: differences(*(folder / run for folder in folders)) for run in runs}
    for run, names in found.items():
        print(f"{run:<24}{'differs in ' + ', '.join(names[-3:]) if names else 'identical'}")
    sys.exit(any(found.values()))


if __name__ == "__main__":
    train_all(Path(sys.argv[2])) if sys.argv[1:2] == ["--train"] else main()
