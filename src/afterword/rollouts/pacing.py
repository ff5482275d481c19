"""Two ways to drive many episodes: in lock step, or each at its own pace."""

import math
import time
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from afterword.rollouts.calls import Call, Caller
from afterword.sampling.interface import Request, Sampler, Sampling
from afterword.trajectory import Trajectory
from afterword.user_code.containment import contained
from afterword.user_code.time_limit import Thread

# An episode yields requests, and calls of its environment or tools, and is sent their results.
Play = Generator[Call | Request, Any, Trajectory]


def in_lock_step(
    plays: Sequence[Play], caller: Caller, sampler: Sampler, sampling: Sampling
) -> list[Trajectory]:
    """Sample each turn as one batch. Nothing then depends on timing, not even rounding.

    Each episode must yield a call and a request in turn.
    """
    ended: dict[Play, Trajectory] = {}
    results: dict[Play, Any] = dict.fromkeys(plays)
    while asked := {x: y for x, result in results.items() if (y := _send(x, result, ended))}:
        jobs = list(asked.values())
        is_call = isinstance(jobs[0], Call)
        answers = caller.run(jobs) if is_call else sampler.sample(jobs, sampling)
        results = dict(zip(asked, answers, strict=True))
    return [ended[play] for play in plays]


class _Pending(NamedTuple):
    play: Play
    job: Any  # a call or a request
    deadline: float


def at_own_pace(
    plays: Sequence[Play], caller: Caller, sampler: Sampler, sampling: Sampling
) -> list[Trajectory]:
    """Go on with each episode as soon as its own sample or call is done."""
    ended: dict[Play, Trajectory] = {}
    pending: dict[Future[Any], _Pending] = {}

    def advance(play: Play, result: Any) -> None:
        if isinstance(job := _send(play, result, ended), Call):
            deadline = time.monotonic() + caller.seconds
            pending[caller.start(job, threads[play])] = _Pending(play, job, deadline)
        elif job:
            pending[sampler.submit(job, sampling)] = _Pending(play, job, math.inf)

    with contained(), ExitStack() as stack:
        # One thread for all of an episode's calls, as some objects, like SQLite's, demand.
        threads = {play: stack.enter_context(closing(Thread())) for play in plays}
        for play in plays:
            advance(play, None)
        while pending:
            soonest = min(each.deadline for each in pending.values())
            sampler.wait(pending, None if soonest == math.inf else soonest - time.monotonic())
            now = time.monotonic()
            for future in [x for x, each in pending.items() if x.done() or each.deadline <= now]:
                play, job, _ = pending.pop(future)
                if not future.done():  # it timed out, and still holds its thread
                    threads[play] = stack.enter_context(closing(Thread()))
                is_call = isinstance(job, Call)
                advance(play, caller.result(job, future) if is_call else future.result())
    return [ended[play] for play in plays]


def _send(play: Play, result: Any, ended: dict[Play, Trajectory]) -> Any:
    """Give an episode its result, and return what it asks for next: None if it has ended."""
    try:
        return play.send(result)
    except StopIteration as end:
        ended[play] = end.value
        return None
