"""Train a tiny model through a server, and in the process itself as a control.

    python -m benchmarks.servers.learning [SEED ...]

The server is the real vLLM if AFTERWORD_TEST_VLLM is set: see testbed/servers.py.
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean

import servers
import tiny

import afterword
from benchmarks.common import record

TASK = {
    "data": [a + b for a in "abcd" for b in "efgh"],
    "eval_data": [a + b for a in "efgh" for b in "abcd"],
    "eval_samples": 4,
    "reward": tiny.share_of_a,
    "steps": 20,
    "prompts_per_step": 4,
    "group_size": 6,
    "max_new_tokens": 6,
    "temperature": 0.8,
    "precision": "fp32",
    "quiet": True,
    "report": False,
    "trackers": "none",
    "checkpoint_every": 0,
}
# Adapters first: training all the weights leaves the server with other ones.
WAYS = [{"lora_rank": 8, "lr": 5e-3}, {"lr": 2e-3}]


def measured(model, **settings):
    with tempfile.TemporaryDirectory() as out:
        run = afterword.train(model=model, out=out, **TASK | settings)
        metrics = tiny.lines(Path(out, "metrics.jsonl"))
    gaps = [x["mismatch/mean"] for x in metrics if x["mismatch/mean"] is not None]
    return {
        "held-out reward": [x["reward/mean"] for x in (run.evaluations[0], run.evaluations[-1])],
        "mismatch/mean": fmean(gaps),
    }


def main(model, server, seeds):
    kind = "vllm" if servers.COMMAND else "stand-in"
    for way in WAYS:
        for seed in seeds:
            settings = way | {"seed": seed}
            result = measured(model, server=server.url, **settings)
            record("server_learning", {"sampler": kind, **settings, **result})
            record("server_learning", {"sampler": "own", **settings, **measured(model, **settings)})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        server = servers.server(model := servers.saved(scratch))
        try:
            main(model, server.start(), list(map(int, sys.argv[1:])) or range(3))
        finally:
            server.stop()
