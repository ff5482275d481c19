"""Back ends: how attention, linear layers and the decoding step run on each kind of device.

Code that asks which device or processor it is on belongs in this package, and nowhere else.
"""

import torch

from afterword.policy.backends.cpu.backend import CpuBackend
from afterword.policy.backends.cuda.backend import CudaBackend
from afterword.policy.backends.reference.backend import Backend

_BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend}


def backend_for(device: torch.device) -> Backend:
    return _BACKENDS.get(device.type, Backend)(device)
