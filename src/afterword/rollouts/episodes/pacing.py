"""Two ways to drive many episodes: in lock step, or each at its own pace."""

import inspect
import logging
import math
import time
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import torch

from afterword.rollouts.episodes.calls import Caller, Failure, UserCall
from afterword.sampling.interface import Sampler, SampleRequest, SamplingParams
from afterword.trajectory import Trajectory
from afterword.user_code.containment import contained
from afterword.user_code.main_thread import MainThread
from afterword.user_code.signals import Termination
from afterword.user_code.threads import Thread
from afterword.user_code.time_limit import Job, report_unstopped

log = logging.getLogger(__name__)

# For calls under way when a run ends, so that their episodes are closed on their own threads.
_FINISHING_SECONDS = 1.0

# An episode yields requests, and calls of its environment or tools, and is sent their results.
Play = Generator[UserCall | SampleRequest, Any, Trajectory]


def in_lock_step(
    plays: Sequence[Play],
    caller: Caller,
    sampler: Sampler,
    sampling: SamplingParams,
    closers: Mapping[Play, UserCall],
) -> list[Trajectory]:
    """Sample each turn as one batch. Nothing then depends on timing, not even rounding.

    Each episode must yield a call and a request in turn. Its closer is called however it ends.
    """
    ended: dict[Play, Trajectory] = {}
    results: dict[Play, Any] = dict.fromkeys(plays)
    unclosed, termination = dict(closers), Termination()

    def close(done: Iterable[Play]) -> None:
        with termination.deferred():
            _warn_of_closing(caller.run([unclosed.pop(x) for x in done if x in unclosed]))

    with termination.raised():
        try:
            while asked := {x: y for x, got in results.items() if (y := _send(x, got, ended))}:
                close(ended)
                jobs = list(asked.values())
                is_call = isinstance(jobs[0], UserCall)
                answers = caller.run(jobs) if is_call else sampler.sample(jobs, sampling)
                results = dict(zip(asked, answers, strict=True))
        finally:
            close(plays)
    return [ended[play] for play in plays]


def at_own_pace(
    plays: Sequence[Play],
    caller: Caller,
    sampler: Sampler,
    sampling: SamplingParams,
    closers: Mapping[Play, UserCall],
) -> list[Trajectory]:
    """Go on with each episode as soon as its own sample or call is done.

    An episode's closer is called however it ends.
    """
    episodes, termination = _OwnPace(caller, sampler, sampling, closers), Termination()
    with contained(), termination.raised():
        try:
            episodes.play(plays)
        finally:
            with termination.deferred():
                episodes.close()
    return [episodes.ended[play] for play in plays]


class _Running(NamedTuple):
    play: Play
    call: UserCall
    job: Job
    deadline: float


class _OwnPace:
    """The episodes of one batch, each waiting for a sample, for a call or for the main thread."""

    def __init__(
        self,
        caller: Caller,
        sampler: Sampler,
        sampling: SamplingParams,
        closers: Mapping[Play, UserCall],
    ) -> None:
        self._caller, self._sampler, self._sampling = caller, sampler, sampling
        self._unclosed = dict(closers)
        self.ended: dict[Play, Trajectory] = {}
        self._samples: dict[Future[Any], Play] = {}
        self._running: dict[Future[Any], _Running] = {}
        self._queue: deque[tuple[Play, UserCall]] = deque()  # for the main thread
        self._main_thread = MainThread()
        # One thread for all of an episode's calls, as some objects, like SQLite's, demand.
        self._threads: dict[Play, Thread] = {}
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def play(self, plays: Sequence[Play]) -> None:
        for play in plays:
            self._advance(play, None)
        while self._samples or self._running or self._queue:
            if self._queue:
                self._call_on_main_thread(*self._queue.popleft())
            else:
                self._wait()

    def close(self) -> None:
        """Stop the calls of any episodes that are unfinished, and close those episodes."""
        unfinished = [x for x, each in self._running.items() if each.play not in self.ended]
        wait(unfinished, _FINISHING_SECONDS)
        for future in unfinished:
            self._stop(self._running.pop(future))
        for play in list(self._unclosed):
            self._start(play, self._unclosed.pop(play))
        for future, running in self._running.items():
            wait([future], min(running.deadline - time.monotonic(), 1e6))
            _warn_of_closing([self._result(running)])
        for thread in self._threads.values():
            thread.close()

    def _advance(self, play: Play, result: Any) -> None:
        asked = _send(play, result, self.ended)
        if isinstance(asked, UserCall):
            self._place(play, asked)
        elif asked:
            self._samples[self._sampler.submit(asked, self._sampling)] = play
        elif play in self._unclosed:
            self._start(play, self._unclosed.pop(play))

    def _place(self, play: Play, call: UserCall) -> None:
        if call.tool and self._main_thread.takes(call.tool):
            self._queue.append((play, call))
        else:
            self._start(play, call)

    def _start(self, play: Play, call: UserCall) -> None:
        if play not in self._threads:
            self._threads[play] = Thread()
        job = Job(call.function, self._threads[play])
        deadline = time.monotonic() + self._caller.seconds
        self._running[job.future] = _Running(play, call, job, deadline)

    def _call_on_main_thread(self, play: Play, call: UserCall) -> None:
        seconds = self._caller.seconds
        future = self._main_thread.call(call.tool, call.function, seconds, self._go_on_beside)
        if not future.exception() and inspect.isawaitable(future.result()):
            self._start(play, call._replace(function=future.result))
        else:
            self._advance(play, self._caller.result(call, future))

    def _go_on_beside(self, call: Future[Any]) -> None:
        """Play the other episodes from this thread, while the main one waits in a call."""
        for _ in range(len(self._queue)):
            self._place(*self._queue.popleft())
        with torch.cuda.device(self._gpu):  # a new thread begins on the first
            while not call.done():
                self._wait(call)

    def _wait(self, *others: Future[Any]) -> None:
        """Sample until something is done or overdue, and go on with the episodes concerned."""
        soonest = min((x.deadline for x in self._running.values()), default=math.inf)
        seconds = None if soonest == math.inf else soonest - time.monotonic()
        self._sampler.wait([*self._samples, *self._running, *others], seconds)
        for future in [x for x in self._samples if x.done()]:
            self._advance(self._samples.pop(future), future.result())
        now = time.monotonic()
        for future in [x for x, each in self._running.items() if x.done() or each.deadline <= now]:
            running = self._running.pop(future)
            result = self._result(running)
            if running.play in self.ended:
                _warn_of_closing([result])
            else:
                self._advance(running.play, result)
        report_unstopped()

    def _result(self, running: _Running) -> Any:
        if running.job.future.done():
            return self._caller.result(running.call, running.job.future)
        self._stop(running)
        return self._caller.timed_out

    def _stop(self, running: _Running) -> None:
        running.job.stop()
        if not running.job.task and not running.job.future.done():  # it still holds its thread
            self._threads.pop(running.play).close()


def _warn_of_closing(results: Sequence[Any]) -> None:
    for reason in {result.reason for result in results if isinstance(result, Failure)}:
        log.warning("An environment could not be closed: %s.", reason)


def _send(play: Play, result: Any, ended: dict[Play, Trajectory]) -> Any:
    """Give an episode its result, and return what it asks for next: None if it has ended."""
    try:
        return play.send(result)
    except StopIteration as end:
        ended[play] = end.value
        return None
