"""Kill a process of users' code, with all that it has started. Windows has no process groups."""

import os
import signal
from contextlib import suppress

import psutil


def start_group() -> None:
    """Make this process a group of its own, which Ctrl-C does not reach."""
    if hasattr(os, "setsid"):
        os.setsid()


def kill_tree(pid: int) -> None:
    """Kill a process, its descendants, and the groups that any of them leads.

    A group holds their orphans, and the tree holds those that have left the group.
    """
    family = []
    with suppress(psutil.Error):
        family.append(psutil.Process(pid))
        family[0].suspend()  # so that it starts no more
        family += family[0].children(recursive=True)
    for member in reversed(family):
        kill_group(member.pid)
        with suppress(psutil.Error):
            member.kill()
    if not family:
        kill_group(pid)


def kill_group(pid: int) -> None:
    """Kill the group that a process leads, or led before it ended."""
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
