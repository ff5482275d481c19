"""Matmuls on a CPU, each by whichever is fastest for it: MKL, oneDNN or our decoding kernel."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from afterword.model.backends.cpu.library import HAS_AVX2, Call, has_kernels

KERNEL_TOKENS = 32  # with more, packing the weights for oneDNN pays for itself
_VECTOR = 16  # the widest in numbers.h
_HAS_ONEDNN = HAS_AVX2 and torch.backends.mkldnn.is_available()
# In float32 MKL is well behind oneDNN on AMD's processors. On Intel's it is ahead, by up to twice
# where a factor is transposed, as in every backward pass.
_AVOID_MKL = _HAS_ONEDNN and "Intel" not in torch.cpu.get_capabilities().get("cpu_name", "")


def prefers_onednn(weight: Tensor) -> bool:
    return weight.is_mkldnn or (_AVOID_MKL and weight.dtype == torch.float32)


def matmul(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`, outside autograd. The weight may be packed."""
    if prefers_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def packed(weight: Tensor) -> Tensor:
    """Return the weight in oneDNN's own layout, which about doubles its speed on a few tokens."""
    if not _HAS_ONEDNN or weight.dtype == torch.float64:
        return weight
    if weight.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return weight
    return torch.ops.mkldnn._reorder_linear_weight(weight, 32)


def has_kernel(weight: Tensor) -> bool:
    """Whether `matmul_call` takes this weight, once it is contiguous."""
    fits = weight.dtype == torch.float32 and weight.shape[1] % _VECTOR == 0
    is_plain = type(weight) in (Tensor, torch.nn.Parameter)  # a quantised one has no such address
    return fits and is_plain and HAS_AVX2 and has_kernels(weight.dtype)


def matmul_call(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, outputs: Tensor, add: bool = False
) -> Call:
    """Prepare `F.linear` of a few tokens, written to `outputs` or added to them."""
    columns, depth = weight.shape
    assert inputs.shape[-1] == depth and inputs.dtype == weight.dtype
    sizes = inputs.numel() // depth, columns, depth
    return Call("matmul", inputs, weight, bias, outputs, add, *sizes)


class SamplingWeight:
    """Multiplies by the layout of a weight that is fastest for the number of tokens."""

    def __init__(self, weight: Tensor) -> None:
        self.has_kernel = has_kernel(weight)
        self.weight = weight.contiguous() if self.has_kernel else packed(weight)

    def __call__(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        if not self.has_kernel:
            return matmul(inputs, self.weight, bias)
        if inputs.numel() > KERNEL_TOKENS * inputs.shape[-1]:
            is_prefill = inputs.ndim == 3 and len(inputs) == 1  # read once, so not worth a copy
            return matmul(inputs, self.weight if is_prefill else self._packed, bias)
        outputs = inputs.new_empty(*inputs.shape[:-1], len(self.weight))
        matmul_call(inputs.contiguous(), self.weight, bias, outputs)()
        return outputs

    @cached_property
    def _packed(self) -> Tensor:
        return packed(self.weight)
