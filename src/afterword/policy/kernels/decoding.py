"""One new token for each row, in float32: its matrix products and its attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from afterword.policy.kernels.library import Call, serve

MOST_ROWS = 32  # with more, packing the weights for oneDNN pays for itself
_VECTOR = 16  # the widest in numbers.h
_IS_TUNED = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def multiplies(weight: Tensor) -> bool:
    """Whether `product` takes this weight, once it is contiguous."""
    fits = weight.dtype == torch.float32 and weight.shape[1] % _VECTOR == 0
    is_plain = type(weight) in (Tensor, torch.nn.Parameter)  # a quantised one has no such address
    return fits and is_plain and _IS_TUNED and serve(weight)


def product(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, outputs: Tensor, add: bool = False
) -> Call:
    """`F.linear`, written to `outputs` or added to them."""
    columns, depth = weight.shape
    assert inputs.shape[-1] == depth and inputs.dtype == weight.dtype
    sizes = inputs.numel() // depth, columns, depth
    return Call("product", inputs, weight, bias, outputs if add else None, outputs, *sizes)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    caches: Sequence[Tensor],
    prompt_of_row: Tensor,
    lengths: Tensor,
    now: Tensor,
    scale: float,
) -> Call:
    """Over [rows, heads, d]. The key and the value join the caches, at `now`."""
    rows, heads, width = query.shape
    assert rows == len(prompt_of_row)
    tensors = query, key, value, output, *caches, prompt_of_row.contiguous(), lengths, now
    sizes = caches[0].shape[2], caches[2].shape[2], rows, heads, key.shape[1], width
    return Call("decode", *tensors, *sizes, scale)
