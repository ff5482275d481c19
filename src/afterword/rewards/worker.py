"""What runs inside a reward worker, and in the process that cleans up after the workers."""

import inspect
import math
import multiprocessing
import os
import pickle
import signal
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

import psutil

from afterword.errors import UsageError
from afterword.rewards.calls import calling, checked
from afterword.rewards.reward import Failed, Reward, RewardBatch
from afterword.user_code import time_limit
from afterword.user_code.containment import contained
from afterword.user_code.functions import describe
from afterword.user_code.processes import kill_group, kill_tree, start_group

_rewards: dict[int, Reward] = {}
_gates: list[Any] = []  # two semaphores that all workers share


def begin(lifeline: Any, gates: tuple[Any, Any], start_method: str | None) -> None:
    """Set up a new worker, and report its id to the reaper."""
    _gates.extend(gates)
    start_group()  # so that all that it starts can be killed with it
    lifeline.send(os.getpid())
    lifeline.close()
    os.dup2(2, 1)
    multiprocessing.set_start_method(start_method, force=True)  # a reward's pools are not loky's


def load(key: int, name: str, payload: bytes, count: int, index: int) -> None:
    """Load a reward in this worker, as task `index` of `count`, one for each worker."""
    _meet(count, index)
    try:
        with contained():
            _rewards[key] = reward = pickle.loads(payload)  # from our parent, never from a file
    except Exception as error:
        raise UsageError(f"A worker cannot load the reward {name}: {describe(error)}") from error
    # A function from a script arrives without its module, where its own pool looks for helpers.
    names = getattr(getattr(reward.score, "function", None), "__globals__", {})
    if names.get("__name__") == "__main__":
        script = ModuleType("__main__")
        vars(script).update(vars(sys.modules["__main__"]) | names, __spec__=None, __file__=None)
        sys.modules["__main__"] = script


def _meet(count: int, index: int) -> None:
    """Wait for all `count` tasks to start, so that no worker takes two. loky has no Barrier."""
    arrived, leave = _gates
    if index:
        arrived.release()
        leave.acquire()
        return
    for action in (arrived.acquire, leave.release):
        for _ in range(count - 1):
            action()


def score(key: int, batch: RewardBatch) -> tuple[list[float | Failed | None], dict[str, list[Any]]]:
    """Score a batch; return the scores and what the reward logged. The parent keeps the time."""
    reward = _rewards[key]
    with calling(reward.name):
        result = reward.score(batch)
        if inspect.isawaitable(result):
            result = time_limit.wait(time_limit.start(result), math.inf)
    return checked(reward.name, result, batch), batch.logged


def reap(lifeline: Any) -> None:
    """Collect the workers' ids until the parent says so or dies; then kill them and their children.

    A worker cannot watch its parent itself, since a hanging checker may hold its GIL.
    """
    start_group()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    workers = []
    with suppress(EOFError):
        while pid := lifeline.recv():
            with suppress(psutil.Error):
                workers.append(psutil.Process(pid))
    for process in workers:
        if process.is_running():
            kill_tree(process.pid)
        else:
            kill_group(process.pid)
