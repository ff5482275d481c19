"""Spread requests over the servers that are up, and send again those that fail."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import cast

from afterword.errors import RunError
from afterword.sampling.interface import SampleRequest
from afterword.sampling.remote.replica import Release, Replica
from afterword.sampling.remote.vllm import Choice, Json, Unavailable

log = logging.getLogger(__name__)

MOST_REQUESTS = 4096  # that one process has open
_POLL_SECONDS, _RETRY_SECONDS = 5.0, 0.25
_LEAST_ATTEMPTS = 3
_CLEARING_SECONDS = 10.0


def _most_requests() -> int:
    """Leave half of the open files that a process may have. Windows does not limit sockets so."""
    files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1  # -1 is no limit
    return min(MOST_REQUESTS, files // 2) if files > 0 else MOST_REQUESTS


class Pool:
    """A run's servers, as one process sees them. It lives on one event loop."""

    def __init__(self, replicas: Sequence[Replica], seconds: float, failure: Future[None]) -> None:
        self.replicas, self.seconds, self._failure = replicas, seconds, failure
        self.version: int | None = None  # the newest
        self._in_use: Counter[int] = Counter()  # requests, by the version that they asked for
        self._news = asyncio.Condition()
        self._doubts = {replica: asyncio.Event() for replica in replicas}
        self._slots = asyncio.Semaphore(_most_requests())
        self._watchers: list[asyncio.Task[None]] = []
        self._are_all_down = False

    async def versions_in_use(self) -> list[int]:
        """Return those that requests have asked for, and the one that new requests ask for."""
        return [*+self._in_use, *([] if self.version is None else [self.version])]

    async def publish(self, release: Release) -> None:
        """Bring the servers that are up to new weights, or wait until one is up."""
        self.version = release.weights.version
        for replica in self.replicas:
            replica.release = release
        await asyncio.gather(*(self._check(x) for x in self.replicas if not x.problem))
        if not self._watchers:
            self._watchers = [asyncio.create_task(self._watch(x)) for x in self.replicas]
        await self._ready()

    async def generate(self, request: SampleRequest, parameters: Json) -> tuple[Choice, list[int]]:
        """Sample on the group's server. After a failure, sample afresh on the next one."""
        failures: list[float] = []
        async with self._slots:
            while True:
                replica = self._choose(await self._ready(), request.group + len(failures))
                version = replica.release.weights.version
                self._in_use[version] += 1
                try:
                    return await replica.generate(request.prompt_ids, parameters)
                except Unavailable as problem:
                    self._doubts[replica].set()
                    failures.append(time.monotonic())
                    if (
                        len(failures) >= _LEAST_ATTEMPTS
                        and failures[-1] > failures[0] + self.seconds
                    ):
                        raise RunError(
                            f"{request.name} failed {len(failures)} times. At the last, the server "
                            f"at {replica.server.url} {problem}. Read its log."
                        ) from None
                finally:
                    self._in_use -= Counter([version])
                await asyncio.sleep(_RETRY_SECONDS * min(len(failures) - 1, 20))

    def fail(self, error: Exception) -> None:
        """End the run with this error, unless an earlier one does."""
        if not self._failure.done():
            self._failure.set_exception(error)

    async def close(self, clears: bool) -> None:
        """Give up all requests. With `clears`, take our adapters off the servers that are up."""
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        calls = (x.clear() for x in self.replicas if clears and x.version is not None)
        with suppress(TimeoutError):
            await asyncio.wait_for(
                asyncio.gather(*calls, return_exceptions=True), _CLEARING_SECONDS
            )

    def _choose(self, ready: list[Replica], number: int) -> Replica:
        """Deal groups out in turn. Those of a server that is down are dealt out among the rest."""
        turn, place = divmod(number, len(self.replicas))
        own = self.replicas[place]
        return own if own in ready else ready[turn % len(ready)]

    async def _ready(self) -> list[Replica]:
        """Wait until some servers hold the newest weights, and return those."""
        try:
            async with asyncio.timeout(self.seconds), self._news:
                while not self._failure.done():
                    if ready := [x for x in self.replicas if x.is_ready]:
                        return ready
                    await self._news.wait()
        except TimeoutError:
            states = (f"{x.server.url} {x.problem or 'is not ready'}" for x in self.replicas)
            self.fail(
                RunError(
                    f"No server is left after {self.seconds:g} seconds (server_timeout): "
                    f"{'; '.join(states)}. Start one, or correct --server."
                )
            )
        raise cast(Exception, self._failure.exception())

    async def _watch(self, replica: Replica) -> None:
        """Check a server now and then, and as soon as a request to it has failed."""
        doubt = self._doubts[replica]
        while not self._failure.done():
            await asyncio.sleep(_RETRY_SECONDS)
            if replica.is_ready:
                with suppress(TimeoutError):
                    await asyncio.wait_for(doubt.wait(), min(_POLL_SECONDS, self.seconds / 4))
            doubt.clear()
            await self._check(replica)

    async def _check(self, replica: Replica) -> None:
        try:
            await replica.check()
        except Exception as error:
            replica.version = None
            self.fail(error)
        were_all_down = self._are_all_down
        self._are_all_down = all(x.problem for x in self.replicas)
        if self._are_all_down and not were_all_down:
            log.warning("No server is up. Waiting up to %g seconds for one.", self.seconds)
        async with self._news:
            self._news.notify_all()
