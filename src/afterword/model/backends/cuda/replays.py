"""Keep a model's recorded decoding steps for a whole run, with the memory that they read.

A graph holds addresses. So a step's inputs lie in buffers that never move, and after an update
the new working weights are written over the old ones.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from afterword.model.backends.cuda.graphs import Graphs, Step, agrees


class Replays:
    """One model's graphs, by batch size."""

    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self._replays: dict[int, Step | None] = {}
        self._buffers: dict[Hashable, Tensor] = {}
        self._copies: dict[Hashable, Tensor] = {}
        self._layout: Hashable | None = None
        self._is_current = False  # whether a plain step has run on the present weights

    def __reduce__(self) -> tuple[type["Replays"], tuple[Graphs]]:
        """Start a copy empty, as its model will have other addresses."""
        return Replays, (self.graphs,)

    def run(self, size: int, step: Step) -> Tensor:
        """Replay a step, or record it. The next call overwrites the result.

        The first of a stretch runs plainly, because a layer writes its copies when it is called.
        """
        replay = self._replays.get(size)
        if replay and self._is_current:
            return replay()
        if replay:
            result = step()
            if agrees(replay, result):
                self._is_current = True
                return result
            self._replays.clear()  # something has changed that the layout does not show
        result, self._replays[size] = self.graphs.run(step)
        self._is_current = True
        return result

    @torch.inference_mode(False)  # or nothing could write to it outside that mode
    def buffer(self, name: str, shape: torch.Size, device: torch.device) -> Tensor:
        """Return the integers of this name and shape, which never move."""
        if (name, shape) not in self._buffers:
            self._buffers[name, shape] = torch.zeros(shape, dtype=torch.long, device=device)
        return self._buffers[name, shape]

    @torch.inference_mode(False)
    def lasting(self, key: Hashable, copy: Tensor) -> Tensor:
        """Write a working copy over the last one with its key, and return that."""
        old = self._copies.get(key)
        if old is not None and (old.shape, old.dtype) == (copy.shape, copy.dtype):
            return old.copy_(copy)
        self._replays.clear()  # none of them reads the new one
        self._copies[key] = copy.clone()  # it may be a view of a weight, which must not be written
        return self._copies[key]

    @contextmanager
    def stretch(self, layout: Hashable | None, room: float) -> Iterator[None]:
        """Sample from new weights. Afterwards keep the copies, if they fit in `room`."""
        if layout != self._layout:
            self._replays.clear()
        self._layout, self._is_current = layout, False
        try:
            yield
        finally:
            size = sum(copy.nbytes for copy in self._copies.values())
            has_graphs = self.graphs.is_possible and any(self._replays.values())
            if layout is None or size > room or not has_graphs:
                self.forget()

    def forget(self) -> None:
        self._replays.clear()
        self._copies.clear()
        self._layout = None
