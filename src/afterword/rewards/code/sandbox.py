"""Start one Python in bubblewrap, with no network, no files to write, and nothing of the user's."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import psutil

from afterword._support.json_types import JsonObject
from afterword.rewards.code.system_calls import seccomp_filter
from afterword.rewards.reward import RewardError
from afterword.user_code.processes import kill_tree

MEMORY_BYTES = 2**30
OUTPUT_BYTES = 8 * 2**20
_LIMITS = {
    "RLIMIT_AS": MEMORY_BYTES,
    "RLIMIT_FSIZE": OUTPUT_BYTES,
    "RLIMIT_NOFILE": 64,
    "RLIMIT_CORE": 0,
}
_START = "import sys; from inside.start import main; main(int(sys.argv[1]))"


def memory_file(stack: ExitStack, content: bytes = b"") -> BinaryIO:
    """Open a file that has no name, for a sandbox's input or output. `stack` closes it."""
    file = stack.enter_context(os.fdopen(os.memfd_create("sandbox"), "r+b"))
    file.write(content)
    file.seek(0)
    return file


def read(file: BinaryIO) -> bytes:
    return os.pread(file.fileno(), OUTPUT_BYTES, 0)


def unavailable(cause: object) -> RewardError:
    return RewardError(
        f"The model's code needs a sandbox, and none works here: {str(cause).rstrip('.')}. It "
        "takes Linux, bubblewrap and libseccomp (`apt install bubblewrap libseccomp2`), and "
        "permission to make user namespaces, which containers and Ubuntu's AppArmor may withhold."
    )


class Sandbox:
    """A running job of `inside/start.py`. It is killed when `stack` closes."""

    def __init__(
        self, stack: ExitStack, job: JsonObject, stdin: int, stdout: int, *shared: int
    ) -> None:
        """The job gets those descriptors, and a file in memory as its standard error."""
        self.errors = memory_file(stack)
        self._job = memory_file(stack, json.dumps(job | {"limits": _LIMITS}).encode())
        self._python: psutil.Process | None = None
        self.ended, running = os.pipe()  # `ended` can be read once the sandbox has
        stack.callback(os.close, self.ended)
        try:
            rules = memory_file(stack, seccomp_filter()).fileno()
            options = ["--seccomp", str(rules), "--sync-fd", str(running)]
            python = [_python(), "-S", "-B", "-X", "utf8", "-c", _START, str(self._job.fileno())]
            self._process = subprocess.Popen(
                [*_bubblewrap(), *options, *python],
                stdin=stdin,
                stdout=stdout,
                stderr=self.errors,
                env={},
                pass_fds=(rules, running, self._job.fileno(), *shared),
                process_group=0,  # which Ctrl-C does not reach
            )
        except OSError as error:
            raise unavailable(error) from None
        finally:
            os.close(running)
        stack.callback(self.kill)

    def usage(self) -> tuple[float, int]:
        """Return the seconds of processor time that the job has used, and its threads."""
        with suppress(psutil.Error):
            if self._python is None:
                inner = psutil.Process(self._process.pid).children(recursive=True)
                if len(inner) < 2:  # bubblewrap's own init comes first
                    return 0.0, 0
                self._python = inner[1]
            times = self._python.cpu_times()
            return times.user + times.system, self._python.num_threads()
        return 0.0, 0

    def status(self) -> int:
        """Wait for the job's exit status. A sandbox that failed by itself is an error."""
        status = self._process.wait()
        if not self._has_begun:
            message = read(self.errors).decode(errors="replace").strip()[-400:]
            raise unavailable(message or f"bubblewrap ended with status {status}")
        return status

    def kill(self) -> None:
        if self._process.poll() is None:
            if self._has_begun:
                self._process.kill()
            else:  # its child may not yet have arranged to die with it
                kill_tree(self._process.pid)
        self._process.wait()

    @property
    def _has_begun(self) -> bool:
        return os.fstat(self._job.fileno()).st_size == 0


def _python() -> str:
    """Return the interpreter itself, from outside any virtual environment."""
    return str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())


@cache
def _bubblewrap() -> list[str]:
    """Build the command, with a root that holds Python and the system's libraries, read-only."""
    program = shutil.which("bwrap")
    if program is None:
        raise OSError("the program bwrap was not found")
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    own = standard.parent
    folders = [Path(x) for x in ("/usr/lib", "/usr/lib64", "/lib", "/lib64")] + [own]
    command = [program, "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent"]
    command += ["--uid", "65534", "--gid", "65534", "--hostname", "sandbox"]
    for path in dict.fromkeys([*folders, Path("/etc/ld.so.cache"), Path(_python())]):
        command += ["--ro-bind-try", str(path), str(path)]
    # An installed package may hold the user's code, or a benchmark's answers.
    for path in sorted({x for folder in folders for x in folder.glob("python*/*-packages")}):
        if not (path.is_symlink() or path.parent.is_symlink()):
            command += ["--tmpfs", str(path), "--remount-ro", str(path)]
    command += ["--ro-bind", str(Path(__file__).with_name("inside")), "/sandbox/inside"]
    command += ["--remount-ro", "/", "--chdir", "/sandbox"]
    # With one arena, threads do not use up the address space. A fixed hash orders sets alike.
    variables = {"LD_LIBRARY_PATH": str(own), "MALLOC_ARENA_MAX": "1", "PYTHONHASHSEED": "0"}
    for name, value in variables.items():
        command += ["--setenv", name, value]
    return command
