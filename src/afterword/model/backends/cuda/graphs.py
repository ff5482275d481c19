"""Record a decoding step as a CUDA graph, so that later steps cost one launch and no Python."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from warnings import catch_warnings

import torch
from torch import Tensor

from afterword.errors import is_out_of_memory
from afterword.model.failures import first_line

log = logging.getLogger(__name__)

_TOLERANCE = 3e-2  # a graph may choose other matmul kernels, which round otherwise in bfloat16

Step = Callable[[], Tensor]  # reads fixed buffers, and may be run twice on the same contents


class Graphs:
    """Records one model's steps, until it finds that the model cannot be recorded."""

    def __init__(self) -> None:
        self.is_possible = True
        self._is_probed = False

    def run(self, step: Step) -> tuple[Tensor, Step | None]:
        """Run a step. Return its result, and a replay of it if that is possible.

        The plain run compiles the kernels, and shows whether the model waits for the GPU.
        """
        try:
            with _syncs_refused():
                result = step()
        except RuntimeError as error:
            if "synchronizing CUDA operation" not in str(error):
                raise
            self._give_up("it reads from the GPU within its forward pass, as experts may")
            return step(), None
        try:
            replay = _recorder(torch.cuda.current_device()).record(step)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self._give_up(f"recording one failed ({first_line(error)})")
            return result, None
        if not self._is_probed:
            self._is_probed = True
            if not (replay() - result).norm() <= _TOLERANCE * result.norm():
                self._give_up("a replay differed from the plain step")
                return step(), None  # which writes the cache again
        return result, replay

    def _give_up(self, reason: str) -> None:
        self.is_possible = False
        log.warning("This model decodes without CUDA graphs, and more slowly, as %s.", reason)


class _Recorder:
    """Records a device's graphs. They share their memory, so copy a result at once."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._newest: Any = None  # keeps the pool alive

    def record(self, step: Step) -> Step:
        graph, pool = torch.cuda.CUDAGraph(), self._newest and self._newest.pool()
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()
        self._newest = graph

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@cache
def _recorder(device_index: int) -> _Recorder:
    return _Recorder()


@contextmanager
def _syncs_refused() -> Iterator[None]:
    earlier = torch.cuda.get_sync_debug_mode()
    with catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)
