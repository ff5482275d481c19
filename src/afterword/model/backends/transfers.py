"""Send numbers to a device without waiting for it. This needs torch alone, as `klpo` does."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def may_queue(device: torch.device) -> bool:
    """Say whether a copy need not be waited for. MPS would read its source after it is freed."""
    return device.type != "mps"


def upload(numbers: ArrayLike, device: torch.device, dtype: type = np.int64) -> Tensor:
    """Upload integers from nested lists or an array."""
    return torch.from_numpy(np.asarray(numbers, dtype)).to(device, non_blocking=may_queue(device))


def precise(numbers: Tensor, device: torch.device) -> Tensor:
    """Upload float64 numbers to a device. MPS has only float32."""
    numbers = numbers.float() if device.type == "mps" else numbers
    return numbers.to(device, non_blocking=may_queue(device))
