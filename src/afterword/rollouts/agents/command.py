"""Run an agent that is a shell command, in a process group of its own."""

import json
import math
import os
import selectors
import signal
import subprocess
import tempfile
from contextlib import closing, suppress
from typing import Any

import psutil

from afterword.rollouts.agents.program import Outcome
from afterword.user_code.time_limit import Thread

_KEPT_BYTES = 4096  # of the end of each output


class Command:
    """A `Program`."""

    name, at_once = "agent_command", 16

    def __init__(self, command: str) -> None:
        self._command = command

    def start(self, base_url: str, api_key: str, row: dict[str, Any]) -> "_Running":
        unproxied = os.environ.get("no_proxy", os.environ.get("NO_PROXY"))
        variables = {
            "OPENAI_API_KEY": api_key,
            "OPENAI_AGENTS_DISABLE_TRACING": "1",  # or that SDK sends each chat to OpenAI
            "PYTHONUNBUFFERED": "1",  # or one that is killed has printed nothing
            **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], base_url),
            **dict.fromkeys(
                ["no_proxy", "NO_PROXY"], ",".join(filter(None, [unproxied, "127.0.0.1"]))
            ),
        }
        with tempfile.TemporaryFile("w+") as stdin:  # a pipe would block if it were never read
            print(json.dumps(row, default=_listed), file=stdin)
            stdin.seek(0)
            process = subprocess.Popen(
                self._command,
                shell=True,
                env=os.environ | variables,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        return _Running(process)


class _Running:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self._tails: dict[Any, bytes] = {process.stdout: b"", process.stderr: b""}
        with closing(Thread()) as thread:
            self.future = thread.submit(self._watch)

    def outcome(self) -> Outcome:
        if status := self._process.returncode:
            return Outcome(failure=f"exited with status {status}", has_crashed=True)
        lines = self._tails[self._process.stdout].decode(errors="replace").strip().splitlines()
        last = lines[-1].strip() if lines else ""
        if last in ("None", "null"):
            return Outcome()
        with suppress(ValueError):
            if math.isfinite(reward := float(last)):
                return Outcome(reward)
        return Outcome(failure="did not print a finite number, or null, as its last line")

    def stop(self) -> str:
        if not self.future.done():
            descendants = []
            with suppress(psutil.Error):  # some may have left the group
                descendants = psutil.Process(self._process.pid).children(recursive=True)
            self._kill_group()
            for descendant in descendants:
                with suppress(psutil.Error):
                    descendant.kill()
        self.future.result()
        tails = (tail.decode(errors="replace").strip()[-300:] for tail in self._tails.values())
        return "\n".join(filter(None, tails))

    def _watch(self) -> None:
        """Read until the process exits. Its children may hold the pipes open for longer."""
        with self._process as process, selectors.DefaultSelector() as selector:
            for pipe in self._tails:
                selector.register(pipe, selectors.EVENT_READ)
            has_exited = False
            while selector.get_map() and not has_exited:
                has_exited = process.poll() is not None
                for key, _ in selector.select(0 if has_exited else 0.2):
                    if not (data := os.read(key.fd, 2**20)):
                        selector.unregister(key.fileobj)
                    self._tails[key.fileobj] = (self._tails[key.fileobj] + data)[-_KEPT_BYTES:]
        self._kill_group()

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
