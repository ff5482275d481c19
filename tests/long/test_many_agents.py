import json
import os
import subprocess
import sys

import faulty_runs
import pytest

# oneDNN keeps a kernel for each shape of matmul, up to a limit that 20 steps do not reach.
NO_KERNEL_CACHE = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0", "LRU_CACHE_CAPACITY": "1"}


@pytest.mark.parametrize(("kind", "agents"), [("functions", 256), ("commands", 16)])
def test_threads_files_and_memory_are_flat_over_20_steps(kind, agents, tmp_path):
    command = [sys.executable, faulty_runs.__file__, tmp_path, kind, str(agents)]
    usage = subprocess.check_output(command, env=os.environ | NO_KERNEL_CACHE)
    threads, files, memory = zip(*json.loads(usage), strict=True)
    print(f"{threads=}\n{files=}\nMB={[x >> 20 for x in memory]}")
    # A thread or a connection may still be closing when a step is measured.
    assert min(threads[-5:]) <= min(threads[:5]) and min(files[-5:]) <= min(files[:5])
    assert max(memory[10:]) - max(memory[:10]) < 10 * 2**20
