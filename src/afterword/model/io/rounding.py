"""Round weights to bfloat16 without losing a small update."""

import zlib

import torch
from torch import Tensor

_AT_ONCE = 2**22  # values, so that the random numbers take little memory
_DROPPED_BITS = 16  # bfloat16 is the upper half of float32


def stochastically_rounded(weight: Tensor, name: str) -> Tensor:
    """Round each float32 value up or down, with chances that leave its expectation as it is.

    RL moves most weights by less than half a step of bfloat16, which rounding to the nearest value
    would undo. A value that bfloat16 holds stays as it is. `name` alone seeds the random numbers.
    """
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    values = weight.to("cpu").flatten()
    result = torch.empty_like(values, dtype=torch.bfloat16)
    for part, rounded in zip(values.split(_AT_ONCE), result.split(_AT_ONCE), strict=True):
        noise = torch.randint(2**_DROPPED_BITS, part.shape, generator=generator, dtype=torch.int32)
        bits = (part.view(torch.int32) + noise) & -(2**_DROPPED_BITS)
        rounded.copy_(torch.where(part.isfinite(), bits.view(torch.float32), part))
    return result.view(weight.shape)
