"""Begin a sandbox's job: set its limits, and then run a script, a program's server or tests."""

import builtins
import io
import json
import os
import resource
import sys


def main(job_fd: int) -> None:
    with open(job_fd, "r+b") as file:
        job = json.load(file)
        for name, limit in job["limits"].items():
            resource.setrlimit(getattr(resource, name), (limit, limit))
        file.truncate(0)  # tells the parent that the sandbox worked; no program gets this file
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # which `site` would have added
    if job["role"] == "script":
        _run_script(job["source"])
        return
    # Standard input and output are pipes between the program and the tests. Neither prints there.
    with os.fdopen(os.dup(0), "rb") as reader, os.fdopen(os.dup(1), "wb", buffering=0) as writer:
        os.close(0)
        os.close(1)
        sys.stdin = io.StringIO()
        sys.stdout = sys.stderr = _Discard()
        if job["role"] == "program":
            from .program import serve

            serve(job["sources"], reader, writer)
        else:
            from .checker import check

            verdict = check(job, reader, writer)
            os.write(job["verdict_fd"], json.dumps(verdict).encode())
        os._exit(0)


def _run_script(source: str) -> None:
    script = sys.modules["__main__"] = type(sys)("__main__")
    sys.argv = ["program"]
    try:
        exec(compile(source, "program", "exec"), vars(script))
    except Exception as error:
        import traceback

        own_frames = error.__traceback__ and error.__traceback__.tb_next
        traceback.print_exception(type(error), error, own_frames)
        sys.exit(1)


class _Discard(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)
