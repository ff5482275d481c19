"""oneDNN's kernels, which are compiled for each shape, do not pile up."""

import os
import subprocess
import sys

SCRIPT = """
import psutil, torch
from afterword.model.backends.cpu import matmul
weight, resident = matmul.packed(torch.randn(192, 576)), []
for tokens in range(700, 300, -1):
    matmul.matmul(torch.zeros(tokens, 576), weight)
    resident.append(psutil.Process().memory_info().rss)
print((resident[-1] - resident[100]) / 2**20)
"""


def test_new_shapes_take_no_more_memory():
    """With oneDNN's own limit, the last 300 take nearly 200 MiB."""
    env = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True)
    assert float(result.stdout) < 40, result.stderr
