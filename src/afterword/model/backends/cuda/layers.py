"""Launch the Triton kernels for the RMS norm, the rotary embedding, SwiGLU, adapters and draws."""

from typing import Any

import torch
from torch import Tensor

from afterword.model.backends.cuda import layer_kernels as kernels

_TILE_NUMBERS = 1024  # that one program takes at a time
_ADAPTER_TILE = 128  # outputs of one program
_SOFTMAX_BLOCKS = 16  # of one program
_NORM_PARTS = 1024  # partial sums of the weight's gradient


class TritonLayerKernels:
    """The norm and the rotation give `dtype`, in which the next matmul or attention reads them."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def norm(self, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        outputs = inputs.new_empty(inputs.shape, dtype=self.dtype)
        vectors, tiles, sizes, constants = _tiled(inputs)
        kernels.norm[(tiles,)](vectors, weight, outputs, *sizes, epsilon, **constants)
        return outputs

    def norm_backward(
        self, inputs: Tensor, weight: Tensor, grad: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        vectors, tiles, sizes, constants = _tiled(inputs)
        parts = weight.new_empty(min(tiles, _NORM_PARTS), len(weight))
        grad_inputs = inputs.new_empty(inputs.shape)
        tensors = vectors, weight, grad.contiguous(), grad_inputs, parts
        kernels.norm_backward[(len(parts),)](*tensors, *sizes, epsilon, **constants)
        return grad_inputs, parts.sum(0)

    def rotate(self, inputs: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return _rotate(inputs, cos, sin, self.dtype, backward=False)

    def rotate_backward(self, grad: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        return _rotate(grad, cos, sin, dtype, backward=True)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        outputs = gate.new_empty(gate.shape)
        _swiglu(kernels.swiglu, gate, up, outputs)
        return outputs

    def swiglu_backward(self, gate: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        results = gate.new_empty(gate.shape), up.new_empty(up.shape)
        _swiglu(kernels.swiglu_backward, gate, up, grad.contiguous(), *results)
        return results


def add_adapters(products: Tensor, up: Tensor, scales: Tensor) -> Tensor:
    """Do `Backend.add_adapters` in one kernel. The rank is a multiple of 16."""
    (rank, width), rows = up.shape, by_token(products.flatten(0, -2))
    outputs = products.new_empty(*products.shape[:-1], width)
    grid = -(-len(rows) // kernels.DOT_SIDE.value), -(-width // _ADAPTER_TILE)
    constants = {"WIDTH": width, "RANK": rank, "TILE": _ADAPTER_TILE}
    kernels.add_adapters[grid](rows, up, scales, outputs, len(rows), rows.stride(0), **constants)
    return outputs


def softmax_sums(logits: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """Do `Backend.softmax_sums` with two readings of the logits. `block` is a power of two."""
    logits, (rows, width) = by_token(logits), logits.shape
    top, blocks = logits.amax(-1), -(-width // block)
    sums, grid = logits.new_empty(rows, 2, blocks), (rows, -(-blocks // _SOFTMAX_BLOCKS))
    sizes = logits.stride(0), width
    kernels.softmax_sums[grid](logits, top, sums, *sizes, BLOCK=block, TILE=_SOFTMAX_BLOCKS)
    return top, sums[:, 0], sums[:, 1].sum(-1)


def _rotate(inputs: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, backward: bool) -> Tensor:
    outputs = inputs.new_empty(inputs.shape, dtype=dtype)
    vectors, tiles, sizes, constants = _tiled(inputs)
    kernels.rotate[(tiles,)](vectors, cos, sin, outputs, *sizes, **constants, BACKWARD=backward)
    return outputs


def _swiglu(kernel: Any, gate: Tensor, up: Tensor, *others: Tensor) -> None:
    gate, up = (by_token(part.flatten(0, -2)) for part in (gate, up))
    tokens, width = gate.shape
    grid, strides = (tokens, -(-width // _TILE_NUMBERS)), (gate.stride(0), up.stride(0))
    kernel[grid](gate, up, *others, *strides, WIDTH=width, TILE=_TILE_NUMBERS)


def _tiled(inputs: Tensor) -> tuple[Tensor, int, tuple[int, ...], dict[str, int]]:
    """View as [tokens, heads, width]. Also give a launch's tiles, sizes and constants."""
    width, heads = inputs.shape[-1], inputs.shape[2] if inputs.ndim == 4 else 1
    vectors = by_token(inputs.reshape(-1, heads, width))
    count = len(vectors) * heads
    tile = max(1, _TILE_NUMBERS >> (width - 1).bit_length())
    sizes = count, heads, vectors.stride(0)
    return vectors, -(-count // tile), sizes, {"WIDTH": width, "TILE": tile}


def by_token(tensor: Tensor) -> Tensor:
    """Make each token's numbers contiguous. A slice of a merged matmul is so already."""
    return tensor if tensor[:1].is_contiguous() else tensor.contiguous()
