"""A type checker accepts right calls of the public functions, and rejects wrong ones."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CALLS = [
    'afterword.train(model="m", data="d.jsonl", reward="math", {})',
    'afterword.evaluate(model="m", data="d.jsonl", reward="math", {})',
    'afterword.generate(model="m", prompt="p", {})',
    'afterword.Engine("m", {})',
]
RIGHT, MISSPELT, MISTYPED = "max_batch_tokens=8", "max_bach_tokens=8", 'max_batch_tokens="8"'


def test_mypy_rejects_only_the_misspelt_keywords_and_the_wrong_types(tmp_path):
    calls = [call.format(keyword) for call in CALLS for keyword in (RIGHT, MISSPELT, MISTYPED)]
    lines = ["import afterword", *calls]
    (tmp_path / "calls.py").write_text("\n".join(lines))
    # With the project's own settings and files, so that the cache of `make lint` serves.
    command = [sys.executable, "-m", "mypy", "src", tmp_path / "calls.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    numbers = re.findall(r"calls\.py:(\d+): error", result.stdout)
    rejected = {lines[int(number) - 1] for number in numbers}
    assert rejected == {call for call in calls if RIGHT not in call}, result.stdout + result.stderr
