"""float64 on devices that have it. It needs torch alone, as `afterword.klpo` does."""

import torch
from torch import Tensor


def precise(numbers: Tensor, device: torch.device) -> Tensor:
    """Float64 numbers on a device; MPS has only float32."""
    return (numbers.float() if device.type == "mps" else numbers).to(device)
