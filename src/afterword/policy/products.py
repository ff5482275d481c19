"""Matrix products, in the chosen precision and on the best back end for the device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# On AMD processors oneDNN's float32 is well ahead of MKL's, and on Intel's it is no worse.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in (
    "AVX2",
    "AVX512",
)


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, without autograd. The weight may be packed."""
    if weight.is_mkldnn or (_ONEDNN and weight.is_cpu and weight.dtype == torch.float32):
        return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def packed(weight: Tensor) -> Tensor:
    """The weight in oneDNN's own layout, which about doubles its speed on a few rows."""
    if not (_ONEDNN and weight.is_cpu) or weight.dtype == torch.float64:
        return weight
    if weight.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return weight
    return torch.ops.mkldnn._reorder_linear_weight(weight, 32)


def is_linear(module: nn.Module) -> bool:
    """Subclasses, such as quantised layers, compute something else and are left alone."""
    return type(module) in (nn.Linear, Conv1D)


class Linear:
    """Stands in for a linear layer's `forward` for as long as its weights do not change."""

    def __init__(self, layer: nn.Module, dtype: torch.dtype, sampling: bool, keep: bool) -> None:
        self.layer, self.dtype, self.sampling, self.keep = layer, dtype, sampling, keep
        self.transposed = isinstance(layer, Conv1D)
        self._working: tuple[Tensor, Tensor | None] | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        weight, bias = self._working or self._working_copy()
        inputs = inputs.to(self.dtype)
        if not torch.is_grad_enabled():
            return product(inputs, weight, bias)
        return LinearProduct.apply(
            inputs, self.layer.weight, self.layer.bias, weight, bias, self.transposed
        )

    def _working_copy(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.layer.weight, self.layer.bias
        assert isinstance(weight, Tensor) and isinstance(bias, Tensor | None)
        weight = weight.detach().to(self.dtype)
        weight = weight.t() if self.transposed else weight
        bias = None if bias is None else bias.detach().to(self.dtype)
        if self.keep:
            self._working = packed(weight) if self.sampling else weight, bias
        return self._working or (weight, bias)


class LinearProduct(torch.autograd.Function):
    """Computes with the working copy, and sends the gradient to the master weights."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        master_weight: Tensor,
        master_bias: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        transposed: bool,
    ) -> Tensor:
        ctx.save_for_backward(inputs if master_weight.requires_grad else None, weight)
        ctx.transposed = transposed
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        to_inputs = to_weight = to_bias = None
        if ctx.needs_input_grad[0]:
            to_inputs = product(grad, weight.t())
        grad = grad.flatten(0, -2)
        if ctx.needs_input_grad[1]:
            inputs = inputs.flatten(0, -2)
            to_weight = inputs.t() @ grad if ctx.transposed else grad.t() @ inputs
        if ctx.needs_input_grad[2]:
            to_bias = grad.sum(0)
        return to_inputs, to_weight, to_bias, None, None, None
