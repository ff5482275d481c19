"""Pack matrices into 4-bit NormalFloat, and unpack them, with bitsandbytes."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from afterword.errors import UsageError

BLOCK = 64  # weights that share one scale, their largest magnitude
_PART = 2**21  # weights packed at once: on a CPU, each takes 16 bytes meanwhile


def can_pack(weight: Tensor) -> bool:
    """Whether each of its matrices is whole blocks, and each row whole bytes."""
    return weight.shape[-1] % 2 == 0 and weight.shape[-2:].numel() % BLOCK == 0


def pack(weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Turn [..., rows, columns] into bytes of [..., rows, columns / 2] and scales of [..., blocks].

    It rounds to bfloat16 first, so the result does not depend on how the weight was loaded.
    """
    *stack, rows, columns = weight.shape
    packed = torch.empty(*stack, rows, columns // 2, dtype=torch.uint8, device=device)
    scales = torch.empty(*stack, rows * columns // BLOCK, device=device)
    if device.type != "meta":
        sources = weight.detach().flatten().split(_PART)
        targets = packed.view(-1).split(_PART // 2), scales.view(-1).split(_PART // BLOCK)
        for source, codes, maxima in zip(sources, *targets, strict=True):
            blocks = source.to(device, torch.bfloat16).view(-1, BLOCK)
            found, state = library().quantize_4bit(blocks, blocksize=BLOCK, quant_type="nf4")
            codes.copy_(found.view(-1))
            maxima.copy_(state.absmax)
    return packed, scales


def unpack(packed: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    shape = torch.Size((scales.numel(), BLOCK))  # the CPU's kernel errs if a block spans two rows
    state = library().QuantState(
        scales.reshape(-1), shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype
    )
    return library().dequantize_4bit(packed.reshape(-1, 1), state).view(*packed.shape[:-1], -1)


@cache
def library() -> Any:
    try:
        import bitsandbytes.functional
    except ImportError as error:
        raise UsageError(
            f"frozen_precision nf4 needs bitsandbytes: pip install 'afterword[nf4]' ({error})."
        ) from None
    return bitsandbytes.functional
