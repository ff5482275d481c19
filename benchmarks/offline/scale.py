"""Time and peak memory of preparing 100,000 and 1,000,000 short scored rows for training."""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time

from benchmarks.common import REVIEWS, record


def prepare(path):
    import transformers

    import afterword
    from benchmarks.common import train

    class Ready(afterword.Callback):
        def on_start(self, run):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            print(json.dumps({"cpu_seconds": time.process_time() - began, "peak_gib": peak}))
            raise SystemExit

    tokenizer = transformers.AutoTokenizer.from_pretrained(REVIEWS["model"])
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12))
    began = time.process_time()
    train(algorithm="ilql", model=model, tokenizer=tokenizer, data=path, callbacks=[Ready()])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        prepare(sys.argv[1])
    openings = REVIEWS["data"].read_text().splitlines()
    for count in (100_000, 1_000_000):
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            for index in range(count):
                row = {
                    "text": f"{random.choice(openings)} number {index}.",
                    "reward": random.random(),
                }
                print(json.dumps(row), file=file)
            file.flush()
            output = subprocess.check_output([sys.executable, "-m", __spec__.name, file.name])
        record("offline_scale", {"rows": count, **json.loads(output)})
