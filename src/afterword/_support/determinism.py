"""Make a GPU repeat its results bit for bit."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from afterword.errors import RunError

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_REFUSAL = " does not have a deterministic implementation"


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Have torch add in a fixed order where it would use atomics, as in `index_add` on CUDA."""
    options, cudnn = torch.utils.deterministic, torch.backends.cudnn
    with ExitStack() as stack:
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        # An error and not a warning, as only then does fused attention's backward pass obey.
        torch.set_deterministic_debug_mode("error")
        # Nothing here reads empty memory, and timing kernels would choose others on a resume.
        for owner, name in ((options, "fill_uninitialized_memory"), (cudnn, "benchmark")):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, False)
        if _WORKSPACE not in os.environ:
            os.environ[_WORKSPACE] = ":4096:8"
            stack.callback(os.environ.pop, _WORKSPACE, None)
        try:
            yield
        except RuntimeError as error:
            kernel, refused, _ = str(error).partition(_REFUSAL)
            if not refused:
                raise
            raise RunError(
                f"This run needs {kernel}, which torch cannot run deterministically on this "
                "device. Continue with --resume --no-deterministic."
            ) from error
