"""Write sums of two numbers below 100, to train on and to hold out: `make_data.py FOLDER`."""

import json
import random
import sys
from pathlib import Path

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
generator = random.Random(0)
# Each pair appears in one order only, so no held-out sum is a trained one turned round.
pairs = [generator.sample([a, b], 2) for a in range(10, 100) for b in range(2, a)]
generator.shuffle(pairs)
for name, part in (("test", pairs[:200]), ("train", pairs[200:])):
    question = "Calculate {} + {}. Give only the result.".format
    lines = [json.dumps({"prompt": question(a, b), "answer": a + b}) for a, b in part]
    (folder / f"{name}.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")
