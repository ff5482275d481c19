"""Record a decoding step as a CUDA graph, so that later steps cost one launch and no Python."""

import gc
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from afterword.errors import is_out_of_memory
from afterword.model.layers.failures import first_line

log = logging.getLogger(__name__)

_TOLERANCE = 3e-2  # a graph may choose other matmul kernels, which round otherwise in bfloat16
_SYNC_WARNING = "called a synchronizing CUDA operation"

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
        with _noted_syncs() as syncs:
            result = step()
        if syncs:
            self._give_up(f"its forward pass waits for the GPU, at {syncs[0]}")
            return result, None
        try:
            replay = _record(step)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self._give_up(f"recording one failed ({first_line(error)})")
            return result, None
        if not self._is_probed:
            self._is_probed = True
            if not agrees(replay, result):
                self._give_up("a replay differed from the plain step")
                return step(), None  # which writes the cache again
        return result, replay

    def _give_up(self, reason: str) -> None:
        self.is_possible = False
        log.warning("This model decodes without CUDA graphs, and more slowly, as %s.", reason)


def agrees(replay: Step, result: Tensor) -> bool:
    """Whether a replay gives the plain step's result. If not, run the step again."""
    return bool((replay() - result).norm() <= _TOLERANCE * result.norm())


class _Recorder:
    """Records a device's graphs. They share their memory, so copy a result at once."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._newest: Any = None  # keeps the pool alive

    def record(self, step: Step) -> Step:
        graph, pool = torch.cuda.CUDAGraph(), self._newest and self._newest.pool()
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache.
        with _no_garbage_collection(), torch.cuda.stream(self._stream):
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


def _record(step: Step) -> Step:
    """Record a step. Meanwhile the allocator cannot give back what training left it holding."""
    recorder = _recorder(torch.cuda.current_device())
    try:
        return recorder.record(step)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    torch.cuda.empty_cache()
    return recorder.record(step)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pause the collector, since freeing an old graph or kernel would spoil a recording."""
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


@contextmanager
def _noted_syncs() -> Iterator[list[str]]:
    """List the lines at which this thread waits for the GPU.

    torch's switch is for all threads, and a reward or a tool may be using the GPU in another.
    """
    syncs: list[str] = []
    own, show = threading.get_ident(), warnings.showwarning

    def note(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        if _SYNC_WARNING not in str(message):
            show(message, category, filename, lineno, *rest)
        elif threading.get_ident() == own:
            syncs.append(f"{filename}:{lineno}")

    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", _SYNC_WARNING)
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode(earlier)
