"""Sample from a policy in this process, with continuous batching."""

import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakSet

from afterword.errors import UsageError
from afterword.model.paths import LayerHook
from afterword.model.policy import Policy
from afterword.sampling.arrivals import Arrivals
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.runner import Runner
from afterword.sampling.sequence import SampledSequence
from afterword.trajectory import Trajectory


class PolicySampler:
    """A `Sampler` whose model runs on the thread that calls `wait`, and only during that call."""

    is_remote = False

    def __init__(self, policy: Policy, runner_type: type[Runner] = Runner) -> None:
        self.policy, self.busy_seconds = policy, 0.0
        self._runner_type = runner_type
        self._arrivals = Arrivals()
        self._news: SimpleQueue[Any] = SimpleQueue()  # wakes `wait`: what is done, or None
        self._watched: WeakSet[Future[Any]] = WeakSet()
        self._sequences: dict[Future[Trajectory], SampledSequence] = {}  # in the scheduler
        self._runner: Runner | None = None
        self._is_serving = self._keeps_responses = False
        self._hook: LayerHook | None = None

    def submit(self, request: SampleRequest, sampling: SamplingParams) -> Future[Trajectory]:
        return self._queue(SampledSequence(request, sampling))

    @contextmanager
    def serving(self, keep_responses: bool = True) -> Iterator[None]:
        if self._is_serving:
            yield
            return
        self._is_serving, self._keeps_responses = True, keep_responses
        try:
            with self._cancelling_on_error(), self.policy.working_weights(sampling=True):
                yield
        finally:
            self._is_serving = False
            if self._runner:
                self._read_news()
                self._runner.forget_weights()
            if not self._sequences:
                self._runner = None  # training needs the cache's memory

    def wait(self, futures: Collection[Future[Any]], seconds: float | None = None) -> None:
        assert self._is_serving
        deadline = None if seconds is None else time.monotonic() + seconds
        for future in futures:
            self._watch(future)
        has_news, is_patched = True, False
        with ExitStack() as stack:
            while not (has_news and any(future.done() for future in futures)):
                # Each future may be an agent's, which has one call at a time.
                held = self._arrivals.seconds_to_hold(len(futures) - len(self._sequences))
                if not held:
                    self._admit_arrivals()
                if self._sequences:
                    if not is_patched:  # many a wait has nothing to sample, and patching is slow
                        with self._cancelling_on_error():
                            stack.enter_context(self.policy.fixed_weights(sampling=True))
                        is_patched = True
                    self._step()
                left = None if deadline is None else max(0, deadline - time.monotonic())
                idle = min((x for x in (left, held or None) if x is not None), default=None)
                has_news = self._read_news(0 if self._sequences else idle)
                if left == 0:
                    return

    def sample(
        self,
        requests: Sequence[SampleRequest],
        sampling: SamplingParams,
        hook: LayerHook | None = None,
    ) -> list[Trajectory]:
        """Submit all the requests, and return their trajectories. A hook knows them by index."""
        sequences = [SampledSequence(request, sampling) for request in requests]
        for index, sequence in enumerate(sequences):
            sequence.index, sequence.is_private = index, hook is not None
        self._hook = hook
        try:
            with self.serving(keep_responses=False), self.policy.fixed_weights(sampling=True):
                futures = [self._queue(sequence) for sequence in sequences]
                for future in futures:
                    if not future.done():
                        self.wait([future])
        finally:
            self._hook = None
        return [future.result() for future in futures]

    def _queue(self, sequence: SampledSequence) -> Future[Trajectory]:
        try:
            sequence.request.check_fits(sequence.sampling, self.policy.codec.context_length)
        except UsageError as error:
            sequence.future.set_exception(error)
        else:
            self._arrivals.add(sequence)
            self._news.put(None)
        return sequence.future

    def _admit_arrivals(self) -> None:
        if self._arrivals:
            with self._cancelling_on_error():
                self._runner = self._runner or self._runner_type(self.policy)
            for sequence in self._arrivals.take():
                if not sequence.future.cancelled():
                    self._sequences[sequence.future] = sequence
                    self._runner.scheduler.waiting.append(sequence)
                    self._watch(sequence.future)

    def _step(self) -> None:
        assert self._runner
        began = time.monotonic()
        with self._cancelling_on_error():  # the cache then has slots that were never written
            self._runner.step(self._hook, self._keeps_responses)
        seconds = time.monotonic() - began
        self._arrivals.note_pass(seconds)
        self.busy_seconds += seconds

    def _watch(self, future: Future[Any]) -> None:
        if future not in self._watched:
            self._watched.add(future)
            future.add_done_callback(self._news.put)

    def _read_news(self, seconds: float | None = 0) -> bool:
        """Forget the requests that are done or cancelled. Wait this long for any news at all."""
        has_news = False
        with suppress(Empty):
            while True:
                future = self._news.get(timeout=0 if has_news else seconds)
                has_news = True
                sequence = self._sequences.pop(future, None)
                if sequence and self._runner and self._runner.scheduler.holds(sequence):
                    self._runner.scheduler.remove(sequence, keep=len(sequence.request.prompt_ids))
        return has_news

    @contextmanager
    def _cancelling_on_error(self) -> Iterator[None]:
        """Leave no caller waiting for a sampler that has failed."""
        try:
            yield
        except BaseException:
            futures, self._sequences, self._runner = list(self._sequences), {}, None
            for future in futures + [sequence.future for sequence in self._arrivals.take()]:
                future.cancel()
            raise
