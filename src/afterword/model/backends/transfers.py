"""Send numbers to a device without waiting for it. This needs torch alone, as `klpo` does."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(numbers: Any, device: torch.device, dtype: type = np.int64) -> Tensor:
    """Upload integers from nested lists or an array."""
    return torch.from_numpy(np.asarray(numbers, dtype)).to(device, non_blocking=True)


def precise(numbers: Tensor, device: torch.device) -> Tensor:
    """Upload float64 numbers to a device. MPS has only float32."""
    return (numbers.float() if device.type == "mps" else numbers).to(device, non_blocking=True)
