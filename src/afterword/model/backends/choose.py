"""Choose the device, its back end and the precision."""

import logging
from typing import Any

import torch

from afterword.errors import UsageError
from afterword.model.backends.cpu.backend import CpuBackend
from afterword.model.backends.cuda.backend import CudaBackend
from afterword.model.backends.reference.backend import Backend
from afterword.settings.model import Precision

log = logging.getLogger(__name__)

_BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend}


def backend_for(device: torch.device) -> Backend:
    return _BACKENDS.get(device.type, Backend)(device)


def backend_for_model(device: torch.device, model: Any, dtype: torch.dtype) -> Backend:
    """Return the device's fastest back end whose kernels are right for this model."""
    if not isinstance(fallback := backend_for(device), CudaBackend):
        return fallback
    # Triton may be missing, and can fail in any way on a GPU or a shape that it has not met.
    try:
        from afterword.model.backends.cuda.probe import check_kernels
        from afterword.model.backends.cuda.triton_backend import TritonBackend

        backend = TritonBackend(device)
        with backend.full_precision():
            check_kernels(backend, model.config.get_text_config(), dtype)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        log.warning(
            "The Triton kernels cannot be used here (%s: %s). torch does their work, with the "
            "same results, but several times slower.",
            type(error).__name__,
            reason,
        )
        log.debug("The kernels' probe failed.", exc_info=True)
        return fallback
    return backend


def choose_device(name: str) -> torch.device:
    if name == "auto":
        found = torch.accelerator.current_accelerator(check_available=True)
        name = found.type if found and found.type in ("cuda", "mps") else "cpu"
    if not torch.get_device_module(name).is_available():
        raise UsageError(f"device is {name!r}, but torch finds none here. Use 'auto' or 'cpu'.")
    return torch.device(name)


def choose_precision(name: Precision, device: torch.device) -> Precision:
    """Resolve `auto` to bfloat16 only where the hardware has it; emulated, it is slower."""
    if name != "auto":
        return name
    return "bf16" if backend_for(device).has_bfloat16() else "fp32"
