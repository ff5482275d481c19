"""Matmuls on a CPU, each by whichever is fastest for it: MKL, oneDNN or our decoding kernel."""

import os
from collections.abc import Callable
from functools import cache, cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from afterword.model.backends.cpu.library import HAS_AVX2, BatchSize, KernelCall, has_kernels
from afterword.model.layers.adapters import Adapter

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
KERNEL_TOKENS = 32 if _HAS_AVX512 else 64  # with more, packing weights for oneDNN pays for itself
_VECTOR_BYTES = 64  # the widest in numbers.h
_HAS_AMX = torch.cpu._is_amx_tile_supported()  # which oneDNN uses for bfloat16, and our kernel not
_HAS_ONEDNN = HAS_AVX2 and torch.backends.mkldnn.is_available()
_IS_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
# In float32 MKL is well behind oneDNN on AMD's processors with AVX-512. Elsewhere it is ahead, by
# up to twice where a factor is transposed, as in every backward pass.
_AVOID_MKL = _HAS_ONEDNN and _HAS_AVX512 and not _IS_INTEL

# oneDNN and torch each keep the kernels of 1,024 shapes, at half a megabyte each. Nearly every pass
# has new shapes, and needs only a few dozen. Both read these limits at their first matmul.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


def prefers_onednn(weight: Tensor) -> bool:
    """Whether oneDNN multiplies by this weight faster than torch's default does."""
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
    """Whether `matmul_call` takes this weight, once it is contiguous, and is fastest for it."""
    is_plain = type(weight) in (Tensor, torch.nn.Parameter)  # a quantised one has no such address
    fits = weight.shape[1] * weight.element_size() % _VECTOR_BYTES == 0
    if not (is_plain and fits and HAS_AVX2 and has_kernels(weight.dtype)):
        return False
    return weight.dtype == torch.float32 or (not _HAS_AMX and _multiplies_bfloat16())


def matmul_call(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    outputs: Tensor,
    add: bool = False,
    adapter: Adapter | None = None,
) -> KernelCall:
    """Prepare `F.linear` of a few float32 tokens, written to `outputs` or added to them."""
    columns, depth = weight.shape
    assert inputs.shape[-1] == depth and inputs.dtype == outputs.dtype == torch.float32
    extras = [x if x is None else x.float() for x in (bias, *(adapter or (None, None)))]
    sizes = BatchSize(inputs.numel() // depth), columns, depth, len(adapter.down) if adapter else 0
    is_bfloat16 = weight.dtype == torch.bfloat16
    return KernelCall("matmul", inputs, weight, *extras, outputs, add, is_bfloat16, *sizes)


@cache
def _multiplies_bfloat16() -> bool:
    """Probe the kernel, whose instruction differs between processors. Small integers are exact."""
    inputs, weight = (torch.arange(rows * 64.0).view(rows, 64) % 11 - 5 for rows in (5, 7))
    outputs = torch.empty(5, 7)
    matmul_call(inputs, weight.bfloat16(), None, outputs)()
    return outputs.equal((inputs[:, None] * weight).sum(-1))


class SamplingWeight:
    """Multiplies by the layout of a weight that is fastest for the number of tokens."""

    def __init__(self, weight: Tensor) -> None:
        self.has_kernel, self.dtype = has_kernel(weight), weight.dtype
        self.weight = _contiguous(weight) if self.has_kernel else packed(weight)

    def __call__(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        if not self.has_kernel:
            return matmul(inputs, self.weight, bias)
        if not self._is_for_kernel(inputs):
            is_prefill = inputs.ndim == 3 and inputs.shape[1] > 1  # too seldom to be worth a copy
            return matmul(inputs, self.weight if is_prefill else self._packed, bias)
        outputs = inputs.new_empty(*inputs.shape[:-1], len(self.weight), dtype=torch.float32)
        matmul_call(inputs.float().contiguous(), self.weight, bias, outputs)()
        return outputs.to(self.dtype)

    def prepared(
        self,
        inputs: Tensor,
        bias: Tensor | None,
        outputs: Tensor,
        add: bool,
        adapter: Adapter | None,
    ) -> Callable[[], None]:
        """Return what does `matmul_call`'s work on [tokens, width], by the kernel or a library."""
        if self._is_for_kernel(inputs):
            return matmul_call(inputs, self.weight, bias, outputs, add, adapter)

        def by_library() -> None:
            rounded = inputs.to(self.dtype)
            result = self(rounded, bias)
            if adapter:
                adapter.add_to(result, rounded)
            (outputs.add_ if add else outputs.copy_)(result)

        return by_library

    def _is_for_kernel(self, inputs: Tensor) -> bool:
        return self.has_kernel and inputs.numel() <= KERNEL_TOKENS * inputs.shape[-1]

    @cached_property
    def _packed(self) -> Tensor:
        return packed(self.weight)


def _contiguous(weight: Tensor) -> Tensor:
    """Copy a transposed weight, as GPT-2's are, in strips that stay in the processor's cache."""
    if weight.is_contiguous():
        return weight
    result = torch.empty_like(weight, memory_format=torch.contiguous_format)
    for strip, source in zip(result.split(64, 1), weight.split(64, 1), strict=True):
        strip.copy_(source)
    return result
