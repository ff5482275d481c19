"""Run the CUDA back end on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
from contextlib import contextmanager

import pytest
import torch

from afterword.model.backends import choose
from afterword.model.backends.cuda import graphs
from afterword.model.backends.cuda.backend import CudaBackend
from afterword.model.backends.reference.backend import Backend

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"

needs_triton = pytest.mark.skipif(
    not (HAS_GPU or os.environ.get("TRITON_INTERPRET")), reason="needs a GPU, or `make test-all`"
)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
needs_stand_in = pytest.mark.skipif(HAS_GPU, reason="the graphs are real")


@contextmanager
def cuda_back_end():
    """With no GPU, put the CUDA back end on the CPU. Yields what then stands in for its graphs."""
    if HAS_GPU:
        yield None
        return
    import recorded_graphs
    from interpreted_bfloat16 import with_bfloat16

    with pytest.MonkeyPatch.context() as patch, with_bfloat16():
        stand_in = recorded_graphs.Recorder()
        patch.setitem(choose._BACKENDS, "cpu", CudaBackend)
        patch.setattr(graphs, "_recorder", lambda _: stand_in)
        patch.setattr(torch.cuda, "get_sync_debug_mode", lambda: "default")
        patch.setattr(torch.cuda, "set_sync_debug_mode", stand_in.set_sync_debug_mode)
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        for name in ("total_bytes", "free_bytes", "_add_matmul"):  # `out_dtype` is CUDA's
            patch.setattr(CudaBackend, name, getattr(Backend, name))
        for name, few in (("_PROGRAMS", 16), ("_SMALLEST_BATCH", 2)):  # each takes its time
            patch.setattr(f"afterword.model.backends.cuda.kv_cache.{name}", few)
        yield stand_in
