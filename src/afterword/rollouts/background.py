"""Let other threads play episodes on a sampler that the training thread runs."""

import threading
from collections.abc import Collection, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakSet

from afterword.sampling.interface import Sampler, SampleRequest, SamplingParams
from afterword.trajectory import Trajectory


class BackgroundSampler:
    """A `Sampler` that passes requests on to another, and never runs the model itself."""

    is_remote = True
    busy_seconds = 0.0

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._news = threading.Condition()
        self._watched: WeakSet[Future[Any]] = WeakSet()
        self._requests: set[Future[Trajectory]] = set()  # that are not done
        self.is_closed = False

    def submit(self, request: SampleRequest, sampling: SamplingParams) -> Future[Trajectory]:
        future = self._sampler.submit(request, sampling)
        with self._news:
            self._requests.add(future)
            self._watch(future)
        if self.is_closed:
            future.cancel()
        return future

    def serving(self) -> AbstractContextManager[None]:
        return nullcontext()

    def wait(self, futures: Collection[Future[Any]], seconds: float | None = None) -> None:
        # concurrent.futures.wait would sleep through a cancellation.
        with self._news:
            for future in futures:
                self._watch(future)
            limit = None if seconds is None else min(seconds, threading.TIMEOUT_MAX)
            self._news.wait_for(lambda: self.is_closed or any(x.done() for x in futures), limit)
        if self.is_closed:
            raise CancelledError

    def sample(
        self, requests: Sequence[SampleRequest], sampling: SamplingParams
    ) -> list[Trajectory]:
        futures = [self.submit(request, sampling) for request in requests]
        return [future.result() for future in futures]

    def unanswered(self) -> list[Future[Trajectory]]:
        with self._news:
            return list(self._requests)

    def close(self) -> None:
        """Cancel every request, and raise `CancelledError` in each thread that waits."""
        with self._news:
            self.is_closed = True
            self._news.notify_all()
        for future in self.unanswered():
            future.cancel()

    def _watch(self, future: Future[Any]) -> None:
        if future not in self._watched:
            self._watched.add(future)
            future.add_done_callback(self._note_done)

    def _note_done(self, future: Future[Any]) -> None:
        with self._news:
            self._requests.discard(future)
            self._news.notify_all()
