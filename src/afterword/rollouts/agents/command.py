"""Run an agent that is a shell command, in a process group of its own."""

import json
import math
import subprocess
import tempfile
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import IO

from afterword._support.secrets import hide_within, masked
from afterword.chat.messages import Json
from afterword.rollouts.agents.variables import command_variables
from afterword.rollouts.episodes.failures import Failure
from afterword.user_code.processes import kill_group, kill_tree
from afterword.user_code.threads import in_thread

_KEPT_BYTES = 4096  # of the end of each output
_DRAINING_SECONDS = 2.0  # a daemon that the command started may hold its pipes open for ever


class Command:
    """A `Program`."""

    name, at_once = "agent_command", 16

    def __init__(self, command: str) -> None:
        self._command = command
        hide_within(command)

    def start(self, base_url: str, api_key: str, row: Json) -> "_Running":
        with tempfile.TemporaryFile("w+") as stdin:  # a pipe would block if it were never read
            print(json.dumps(row, default=_listed), file=stdin)
            stdin.seek(0)
            process = subprocess.Popen(
                self._command,
                shell=True,
                bufsize=0,
                env=command_variables(self._command, base_url, api_key),
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        return _Running(process)


class _Running:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self._stdout, self._stderr = _Tail(process.stdout), _Tail(process.stderr)
        self.future = in_thread(self._watch)

    def outcome(self) -> float | Failure | None:
        status = self._process.returncode
        if status:
            return Failure(f"{Command.name} exited with status {status}", has_crashed=True)
        lines = self._stdout.text.splitlines()
        last = lines[-1].strip() if lines else ""
        if last in ("None", "null"):
            return None
        with suppress(ValueError):
            if math.isfinite(float(last)):
                return float(last)
        return Failure(f"{Command.name} did not print a finite number, or null, as its last line")

    def stop(self) -> str:
        if not self.future.done():
            kill_tree(self._process.pid)
        self.future.result()
        tails = (masked(tail.text)[-300:] for tail in (self._stdout, self._stderr))
        return "\n".join(filter(None, tails))

    def _watch(self) -> None:
        self._process.wait()
        kill_group(self._process.pid)
        wait([self._stdout.reading, self._stderr.reading], _DRAINING_SECONDS)


class _Tail:
    """The end of what comes through a pipe. A thread reads it, as Windows cannot select on one."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        assert pipe
        self._bytes = b""
        self.reading = in_thread(partial(self._read, pipe))

    @property
    def text(self) -> str:
        return self._bytes.decode(errors="replace").strip()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for data in iter(partial(pipe.read, 2**16), b""):
                self._bytes = (self._bytes + data)[-_KEPT_BYTES:]


def _listed(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)
