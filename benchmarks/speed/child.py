"""Each side runs in a process of its own, which works only while the parent waits for it."""

import importlib
import json
import os
import resource
import select
import subprocess
import sys
import tempfile
from pathlib import Path


class Failed(Exception):
    pass


class Child:
    def __init__(self, function, source=None, **arguments):
        """`source` is a folder that holds another version of afterword."""
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 - closed on exit
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, function, json.dumps(arguments)],
            cwd=Path(__file__).parents[2],
            env=os.environ | ({"PYTHONPATH": str(source)} if source else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.stdin.close()  # which ends a child that is waiting
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.log.close()

    def next(self, limit=None):
        """Let it work until its next report."""
        print(file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], limit)[0]:
            raise Failed(f"Stopped after {limit:.0f} s.")
        if line := self.process.stdout.readline():
            return json.loads(line)
        self.log.seek(0)
        raise Failed(f"{self.log.read()[-2000:]}\nIt ended with status {self.process.wait()}.")


def once(function, limit=None, **arguments):
    with Child(function, **arguments) as child:
        return child.next(limit)


def _serve(function, arguments):
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the trainers print too

    def report(**result):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        result["peak_gib"] = peak / (2**30 if sys.platform == "darwin" else 2**20)
        print(json.dumps(result), file=reports, flush=True)
        if not sys.stdin.readline():
            sys.exit()

    if sys.stdin.readline():
        module, name = function.split(".")
        if module in ("ours", "rollouts"):  # before torch is imported, as the command does
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        getattr(importlib.import_module(f"benchmarks.speed.{module}"), name)(
            report, **json.loads(arguments)
        )


if __name__ == "__main__":
    _serve(*sys.argv[1:])
