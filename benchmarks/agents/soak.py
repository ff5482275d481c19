"""Print threads, open files and memory over 20 steps of agents, of which a tenth go wrong."""

import tempfile
from pathlib import Path

import faulty_runs

if __name__ == "__main__":
    for as_command, agents in ((False, 256), (True, 16)):
        with tempfile.TemporaryDirectory() as folder:
            usage = faulty_runs.train(Path(folder), as_command, agents, steps=20)
        threads, files, memory = zip(*usage, strict=True)
        print(f"{agents=}\n{threads=}\n{files=}\nMB={[x >> 20 for x in memory]}")
