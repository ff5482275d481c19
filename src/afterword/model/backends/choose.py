"""Choose the device, its back end and the precision."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from afterword.errors import UsageError
from afterword.model.backends.cpu.backend import CpuBackend
from afterword.model.backends.cuda.backend import CudaBackend
from afterword.model.backends.reference.backend import Backend
from afterword.model.layers.attention import Attention
from afterword.model.layers.failures import first_line
from afterword.settings.model import Precision

log = logging.getLogger(__name__)

_BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend}
_ACCELERATOR = "cuda"  # what `auto` looks for. MPS has never been tested, so it must be asked for.


class CudaParts(NamedTuple):
    """The parts of the CUDA back end that a user has left on. Graphs need Triton's kernels."""

    triton: bool = True
    graphs: bool = True


def backend_for(device: torch.device) -> Backend:
    return _BACKENDS.get(device.type, Backend)(device)


def backend_for_model(
    device: torch.device,
    dtype: torch.dtype,
    one_pass: Callable[[Attention], None],
    parts: CudaParts,
) -> Backend:
    """Return the device's fastest back end whose kernels are right for a model.

    `one_pass` runs that model on a few tokens, with the attention that it is given.
    """
    fallback = backend_for(device)
    if not (isinstance(fallback, CudaBackend) and parts.triton):
        return fallback
    try:
        from afterword.model.backends.cuda.probe import failed_kernels, shapes_in
        from afterword.model.backends.cuda.triton_backend import TritonBackend
    except (ImportError, AttributeError) as error:  # Triton is missing, or too old
        log.warning(
            "Triton cannot be used here (%s). torch does its kernels' work, with the same results "
            "but more slowly.",
            first_line(error),
        )
        return fallback
    backend = TritonBackend(device)
    backend.graphs.is_possible = parts.graphs
    failures = failed_kernels(backend, shapes_in(one_pass), dtype)
    for kernel, reason in failures.items():
        log.warning(
            "The Triton kernel for %s cannot be used here (%s). torch does its work, with the "
            "same results but more slowly.",
            kernel,
            reason,
        )
    backend.failed = set(failures)
    return backend


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = _ACCELERATOR if torch.get_device_module(_ACCELERATOR).is_available() else "cpu"
    if not torch.get_device_module(name).is_available():
        raise UsageError(f"device is {name!r}, but torch finds none here. Use 'auto' or 'cpu'.")
    return torch.device(name)


def choose_precision(name: Precision, device: torch.device) -> Precision:
    """Resolve `auto` to bfloat16 only where the hardware has it; emulated, it is slower."""
    if name != "auto":
        return name
    return "bf16" if backend_for(device).has_bfloat16() else "fp32"
