"""Sample from vLLM servers."""

import asyncio
import threading
from collections.abc import Collection, Coroutine, Iterator, Sequence
from concurrent import futures as waiting
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from afterword.chat.codec import Ids
from afterword.distributed.group import ProcessGroup
from afterword.errors import UsageError
from afterword.model.policy import Policy
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.remote.pool import Pool
from afterword.sampling.remote.probe import Probe
from afterword.sampling.remote.replica import Release, Replica
from afterword.sampling.remote.requests import Translator
from afterword.sampling.remote.vllm import Json, VLLMClient
from afterword.sampling.remote.weights import WeightFiles
from afterword.settings.server import ServerSettings
from afterword.trajectory import Trajectory

T = TypeVar("T")


class ServerSampler:
    """A `Sampler` whose requests go on by themselves, also while the policy trains.

    Entering `serving` gives the servers the policy's weights, if its version is new. All processes
    must therefore enter it together. Nothing is written or sent before the first time.
    """

    is_remote = True
    busy_seconds = 0.0

    def __init__(
        self,
        policy: Policy,
        settings: ServerSettings,
        folder: Path,
        processes: ProcessGroup,
        prompts: Sequence[Ids],
        sampling: SamplingParams,
    ) -> None:
        """The weights go through `folder`. Servers are probed with `prompts` and `sampling`."""
        self.policy, self.settings = policy, settings
        self.folder, self.processes = folder, processes
        self._translator = Translator(policy)
        self._probe = Probe(self._translator, prompts, sampling)
        self._failure: Future[None] = Future()  # an error that ends the run
        self._version: int | None = None  # that the servers were given
        self._pool: Pool | None = None

    @contextmanager
    def serving(self) -> Iterator[None]:
        if self._version != self.policy.version:
            self._publish()
        yield
        self._raise_failure()  # an agent may have caught it, and ended as if by its own fault

    def submit(self, request: SampleRequest, sampling: SamplingParams) -> Future[Trajectory]:
        try:
            request.check_fits(sampling, self.policy.codec.context_length)
            parameters = self._translator.parameters(request, sampling)
        except UsageError as error:
            refused: Future[Trajectory] = Future()
            refused.set_exception(error)
            return refused
        return self._start(self._sample(request, sampling, parameters))

    def wait(self, futures: Collection[Future[Any]], seconds: float | None = None) -> None:
        if not any(future.done() for future in futures):
            limit = None if seconds is None else min(max(seconds, 0), threading.TIMEOUT_MAX)
            waiting.wait([*futures, self._failure], limit, waiting.FIRST_COMPLETED)
        self._raise_failure()

    def sample(
        self, requests: Sequence[SampleRequest], sampling: SamplingParams
    ) -> list[Trajectory]:
        with self.serving():
            futures = [self.submit(request, sampling) for request in requests]
            for future in futures:
                self.wait([future])
        return [future.result() for future in futures]

    def close(self) -> None:
        """Cancel all requests, take our adapters off the servers, and delete the weights' files."""
        if pool := self._pool:
            self._start(pool.close(clears=self.processes.is_first)).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._files.delete()
            self._pool = None

    async def _sample(
        self, request: SampleRequest, sampling: SamplingParams, parameters: Json
    ) -> Trajectory:
        assert self._pool
        try:
            choice, versions = await self._pool.generate(request, parameters)
            while self._translator.has_stopped_early(request, sampling, choice):
                choice, count = choice._replace(has_stopped=False), len(choice.ids)
                if count == sampling.max_new_tokens:
                    break
                later = request.later(request.prompt_ids + tuple(choice.ids), count)
                left = replace(sampling, max_new_tokens=sampling.max_new_tokens - count)
                parameters = self._translator.parameters(later, left)
                rest, later_versions = await self._pool.generate(later, parameters)
                choice, versions = choice.then(rest), versions + later_versions
            return self._translator.trajectory(request, sampling, choice, versions)
        except Exception as error:
            self._pool.fail(error)
            raise

    def _publish(self) -> None:
        pool, processes = self._pool or self._connect(), self.processes
        self._raise_failure()
        weights, expected = self._files.write(self.policy), self._probe.expect(self.policy)
        in_use = processes.gather(self._start(pool.versions_in_use()).result())
        kept = {weights.label, *map(self._files.label, in_use if weights.adapter else ())}
        release = Release(weights, expected, kept)
        if processes.is_first:
            self._start(pool.publish(release)).result()
        processes.wait()
        if not processes.is_first:
            self._start(pool.publish(release)).result()
        self._files.keep_only(kept)
        self._version = weights.version

    def _connect(self) -> Pool:
        is_adapter = self.policy.model is not self.policy.network
        self._files = WeightFiles(self.folder, self.processes, is_adapter)
        urls, seconds = self.settings.server, self.settings.server_timeout
        replicas = [Replica(VLLMClient(url, seconds), self._files, self._probe) for url in urls]
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="servers", daemon=True)
        self._thread.start()
        self._pool = Pool(replicas, seconds, self._failure)
        return self._pool

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _raise_failure(self) -> None:
        if self._failure.done():
            self._failure.result()
