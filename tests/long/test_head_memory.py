import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_memory_follows_the_chunk_and_not_the_batch():
    """8 x 1024 tokens of a 150,000-token vocabulary would be 4.9 GB of logits."""
    script = """
import resource, torch
from afterword.model.forward.head import Head, HeadShape
layer, hidden = torch.nn.Linear(16, 150_000), torch.randn(8 * 1024, 16, requires_grad=True)
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
before = peak()
head = Head(layer, HeadShape(), 150_000, torch.float32)
head.score(hidden, torch.zeros(len(hidden)).long(), 1.0, False)[0].sum().backward()
print(peak() - before)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert float(result.stdout) < 0.8
