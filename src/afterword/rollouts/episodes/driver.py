"""Play a batch of episodes, of any ways, on one sampler."""

import inspect
import logging
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any

import torch

from afterword.rollouts.episodes.calls import CallThread, UserCall, Waiting, run_calls
from afterword.rollouts.episodes.failures import Failure, warn_of_failures
from afterword.rollouts.episodes.way import Play, Rollout, Way
from afterword.sampling.interface import Sampler, SampleRequest
from afterword.trajectory import Trajectory
from afterword.user_code.containment import contained
from afterword.user_code.main_thread import MainThread
from afterword.user_code.signals import Termination
from afterword.user_code.time_limit import report_unstopped

log = logging.getLogger(__name__)

# For calls under way when a run ends, so that their episodes are closed on their own threads.
_FINISHING_SECONDS = 1.0


def play(rollouts: Sequence[Rollout], sampler: Sampler) -> list[Trajectory]:
    """Play each rollout, and return their trajectories in order."""
    driver = _Driver(rollouts, sampler)
    with ExitStack() as stack:
        # One call of `sample` serves by itself, and knows that it need not cache the responses.
        if any(x.way.has_turns for x in rollouts) or len({id(x.sampling) for x in rollouts}) != 1:
            stack.enter_context(sampler.serving())
            stack.enter_context(contained())
            stack.enter_context(driver.termination.raised())
        stack.callback(driver.close)
        driver.run()
    trajectories = [driver.ended[rollout] for rollout in rollouts]
    warn_of_failures(trajectories, [rollout.request for rollout in rollouts])
    report_unstopped()
    return trajectories


class _Driver:
    """The episodes of one batch, by what each is waiting for."""

    def __init__(self, rollouts: Sequence[Rollout], sampler: Sampler) -> None:
        self._sampler, self.termination = sampler, Termination()
        self._unbegun: dict[Way, deque[Rollout]] = defaultdict(deque)
        for rollout in rollouts:
            self._unbegun[rollout.way].append(rollout)
        self._plays: dict[Rollout, Play] = {}  # that are under way
        self.ended: dict[Rollout, Trajectory] = {}
        # In lock step, an episode waits for the others.
        self._calls: dict[Rollout, UserCall] = {}
        self._requests: dict[Rollout, SampleRequest] = {}
        # At its own pace, it waits for a future or for the main thread.
        self._waits: dict[Rollout, Waiting] = {}
        self._queue: deque[tuple[Rollout, UserCall]] = deque()
        self._main_thread = MainThread()
        self._threads: dict[Rollout, CallThread] = defaultdict(CallThread)
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def run(self) -> None:
        while self._plays or self._waits or any(self._unbegun.values()):
            self._begin_more()
            if self._queue:
                self._call_on_main_thread(*self._queue.popleft())
            elif self._calls or self._requests:
                self._step_together()
                self._go_on()
            elif self._waits:
                self._wait()

    def close(self) -> None:
        """Stop the calls of any episodes that are unfinished, and close those episodes."""
        with self.termination.deferred():
            unfinished = [self._waits.pop(x) for x in self._plays if x in self._waits]
            wait([x.future for x in unfinished if x.is_call], _FINISHING_SECONDS)
            for waiting in unfinished:
                if waiting.is_call:
                    waiting.result()
            for each in self._plays.values():
                each.close()
            begun = [*self.ended, *self._plays]
            self._close_together(begun)
            for rollout in begun:
                self._start_closing(rollout)
            for waiting in self._waits.values():
                wait([waiting.future], min(waiting.seconds_left(), 1e6))
                _warn_of_closing([waiting.result()])
            for thread in self._threads.values():
                thread.close()

    def _begin_more(self) -> None:
        for way, unbegun in self._unbegun.items():
            room = way.at_once - sum(x.way is way for x in self._plays) if unbegun else 0
            for _ in range(min(room, len(unbegun))):
                rollout = unbegun.popleft()
                with self.termination.deferred():  # or an agent could start, and not be listed
                    self._plays[rollout] = way.play(rollout)
                    self._advance(rollout, None)

    def _advance(self, rollout: Rollout, result: object) -> None:
        """Send an episode its result, and arrange what it asks for next."""
        in_lock_step = rollout.way.in_lock_step
        try:
            asked = self._plays[rollout].send(result)
        except StopIteration as end:
            self.ended[rollout] = end.value
            del self._plays[rollout]
            if not in_lock_step:
                self._start_closing(rollout)
            return
        if isinstance(asked, Waiting):
            self._waits[rollout] = asked
        elif isinstance(asked, UserCall) and in_lock_step:
            self._calls[rollout] = asked
        elif isinstance(asked, UserCall):
            self._place(rollout, asked)
        elif in_lock_step:
            self._requests[rollout] = asked
        else:
            future = self._sampler.submit(asked, rollout.sampling)
            self._waits[rollout] = Waiting(future, result=future.result)

    def _step_together(self) -> None:
        """Make all the calls that wait; if none does, sample all the requests."""
        results: Sequence[object]
        if self._calls:
            rollouts = list(self._calls)
            results = run_calls([self._calls.pop(x) for x in rollouts])
        else:
            rollouts = list(self._requests)
            results = self._sample({x: self._requests.pop(x) for x in rollouts})
        for rollout, result in zip(rollouts, results, strict=True):
            self._advance(rollout, result)
        with self.termination.deferred():
            self._close_together(x for x in rollouts if x in self.ended)

    def _sample(self, requests: dict[Rollout, SampleRequest]) -> list[Trajectory]:
        sampling = next(iter(requests)).sampling
        if all(x.sampling is sampling for x in requests):
            return self._sampler.sample(list(requests.values()), sampling)
        futures = [self._sampler.submit(request, x.sampling) for x, request in requests.items()]
        for future in futures:
            if not future.done():
                self._sampler.wait([future])
        return [future.result() for future in futures]

    def _close_together(self, rollouts: Iterable[Rollout]) -> None:
        closers = []
        for rollout in rollouts:
            if rollout.closer and rollout.way.in_lock_step:
                closers.append(rollout.closer)
                rollout.closer = None
        if closers:
            _warn_of_closing(run_calls(closers))

    def _start_closing(self, rollout: Rollout) -> None:
        closer, rollout.closer = rollout.closer, None
        if closer:
            self._waits[rollout] = self._threads[rollout].start(closer)

    def _place(self, rollout: Rollout, call: UserCall) -> None:
        if call.tool and self._main_thread.takes(call.tool):
            self._queue.append((rollout, call))
        else:
            self._waits[rollout] = self._threads[rollout].start(call)

    def _call_on_main_thread(self, rollout: Rollout, call: UserCall) -> None:
        future = self._main_thread.call(call.tool, call.function, call.seconds, self._go_on_beside)
        if not future.exception() and inspect.isawaitable(future.result()):
            self._place(rollout, call._replace(function=future.result, tool=""))
        else:
            self._advance(rollout, call.result(future.result))

    def _go_on_beside(self, call: Future[Any]) -> None:
        """Play the other episodes from this thread, while the main one waits in a call."""
        for _ in range(len(self._queue)):
            self._place(*self._queue.popleft())
        with torch.cuda.device(self._gpu):  # a new thread begins on the first
            while not call.done():
                self._wait(call)

    def _wait(self, *others: Future[Any]) -> None:
        """Sample until something is done or overdue, and go on with the episodes concerned."""
        seconds = min((x.seconds_left() for x in self._waits.values()), default=math.inf)
        futures = [*(x.future for x in self._waits.values()), *others]
        self._sampler.wait(futures, None if seconds == math.inf else seconds)
        self._go_on()

    def _go_on(self) -> None:
        due = {x: y for x, y in self._waits.items() if y.future.done() or y.seconds_left() <= 0}
        for rollout, waiting in due.items():
            del self._waits[rollout]
            if rollout in self.ended:
                _warn_of_closing([waiting.result()])
            else:
                self._advance(rollout, waiting.result())
        if any(waiting.is_call for waiting in due.values()):
            report_unstopped()


def _warn_of_closing(results: Sequence[object]) -> None:
    for reason in {result.reason for result in results if isinstance(result, Failure)}:
        log.warning("An environment could not be closed: %s.", reason)
