"""Keep one server supplied with the newest weights, and know whether it can be used."""

import asyncio
import logging
from collections.abc import Collection
from dataclasses import dataclass

from afterword.chat.codec import Ids
from afterword.sampling.remote.probe import Expected, Probe
from afterword.sampling.remote.vllm import Choice, Json, Unavailable, VLLMClient
from afterword.sampling.remote.weights import FULL_PREFIX, PREFIX, WeightFiles, Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Release:
    """The newest weights, with all that it takes to put them on a server at any later time."""

    weights: Weights
    expected: Expected
    kept: Collection[str]  # the labels of adapters that some request may still ask for


class Replica:
    """One process's view of one server.

    Only the first process gives it weights. It labels them on the server, and the other processes
    read that label, as does every answer. So all can tell when a server has restarted.
    """

    release: Release

    def __init__(self, server: VLLMClient, files: WeightFiles, probe: Probe) -> None:
        self.server, self._files, self._probe = server, files, probe
        self.version: int | None = None  # that it is known to hold
        self.problem = ""  # why it does not answer
        self._was_ours = self._is_left_out = False
        self._lock = asyncio.Lock()
        self._calls: set[asyncio.Task[Choice]] = set()

    @property
    def is_ready(self) -> bool:
        return self.version is not None and self.version >= self.release.weights.version

    async def check(self) -> None:
        """Learn which weights it holds. In the first process, make those the newest."""
        was_up = not self.problem
        async with self._lock:
            if was_up and self.problem:  # another check has just waited in vain
                return
            try:
                label, self.problem = await self.server.label(), ""
                release = self.release  # only now: older files may be gone after that wait
                is_current = label == release.weights.label and self.version is not None
                if self._files.writes and not is_current:
                    await self._supply(release, label)
                    label = release.weights.label
                self.version = self._files.version(label)
            except Unavailable as problem:
                self._leave_out(str(problem))
                return
        if self._is_left_out and self.version is not None:
            self._is_left_out = False
            log.warning("The server at %s is back, with step %d.", self.server.url, self.version)

    async def generate(self, ids: Ids, parameters: Json) -> tuple[Choice, list[int]]:
        """Sample from the newest weights, and return each token's version too."""
        weights = self.release.weights
        call = asyncio.create_task(self.server.generate(ids, parameters, weights.adapter))
        self._calls.add(call)
        try:
            await asyncio.wait([call])
        finally:
            self._calls.discard(call)
            call.cancel()
        if call.cancelled():
            raise Unavailable(self.problem)
        choice = call.result()
        held = {label: self._files.version(label) for label in set(choice.labels)}
        versions = [x for label in choice.labels if (x := held[label]) is not None]
        if len(versions) < len(choice.ids) or min(versions) < weights.version:
            raise Unavailable("answered with other weights than it was given")
        return choice, [weights.version] * len(versions) if weights.adapter else versions

    async def clear(self) -> None:
        """Leave the server with no adapter of ours, and no request that would read one."""
        await self._unload(kept=())
        await self.server.pause("abort")
        await self.server.resume()

    async def _supply(self, release: Release, label: str) -> None:
        server, weights = self.server, release.weights
        if self._was_ours and label.startswith(PREFIX) and not label.startswith(self._files.prefix):
            raise server.error("has been taken by another run. Give each run its own servers.")
        if weights.adapter and label.startswith(FULL_PREFIX):  # too near for the probe, perhaps
            raise server.error(
                "holds the weights that an earlier run trained, and an adapter needs those of "
                "its model. Restart it."
            )
        await self._probe.check_model(server)
        # No process uses a server that is new to us until it has passed the probe.
        is_known = self._files.version(label) is not None
        if weights.adapter:
            if weights.adapter not in await self._unload(release.kept):
                await server.load_adapter(weights.adapter, weights.folder, weights.lora_rank)
        else:
            await server.pause("keep")
            await server.reload(weights.folder)
            await server.set_label(weights.label if is_known else f"{self._files.prefix}unchecked")
        await server.resume()  # also if a run was killed while it had the server paused
        await self._probe.check_logprobs(server, weights.adapter, release.expected)
        await server.set_label(weights.label)
        self._was_ours = True

    async def _unload(self, kept: Collection[str]) -> list[str]:
        """Unload our other adapters, and those of earlier runs. Returns all that were loaded."""
        loaded = await self.server.adapters()
        for name in loaded:
            if name.startswith(PREFIX) and name not in kept:
                await self.server.unload_adapter(name)
        return loaded

    def _leave_out(self, problem: str) -> None:
        self.version, self.problem = None, problem
        for call in self._calls:  # a host that has vanished would never close their connections
            call.cancel()
        if not self._is_left_out:
            self._is_left_out = True
            log.warning("The server at %s %s. It is left out for now.", self.server.url, problem)
