"""Matrix products, in the chosen precision and on the best back end for the device."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from afterword.policy.kernels import decoding
from afterword.policy.recipes import Recipe, recipe_of

_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in (
    "AVX2",
    "AVX512",
)
# In float32 MKL is well behind oneDNN on AMD's processors. On Intel's it is ahead, by up to twice
# where a factor is transposed, as in every backward pass.
_AVOID_MKL = _ONEDNN and "Intel" not in torch.cpu.get_capabilities().get("cpu_name", "")


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, without autograd. The weight may be packed."""
    if weight.is_mkldnn or (_AVOID_MKL and weight.is_cpu and weight.dtype == torch.float32):
        return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def add_product(total: Tensor, inputs: Tensor, weight: Tensor) -> None:
    if total.dtype == weight.dtype and not (_AVOID_MKL and weight.is_cpu):
        total.addmm_(inputs, weight.t())
    else:
        total += product(inputs, weight)


class SamplingWeight:
    """Multiplies by the layout of a weight that is fastest for the rows being decoded."""

    def __init__(self, weight: Tensor) -> None:
        self.has_kernel = decoding.multiplies(weight)
        self.weight = weight.contiguous() if self.has_kernel else packed(weight)

    def __call__(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        if not self.has_kernel:
            return product(inputs, self.weight, bias)
        if inputs.numel() > decoding.MOST_ROWS * inputs.shape[-1]:
            is_prompt = inputs.ndim == 3 and len(inputs) == 1  # read once, so not worth a copy
            return product(inputs, self.weight if is_prompt else self._packed, bias)
        outputs = inputs.new_empty(*inputs.shape[:-1], len(self.weight))
        decoding.product(inputs.contiguous(), self.weight, bias, outputs)()
        return outputs

    @cached_property
    def _packed(self) -> Tensor:
        return packed(self.weight)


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


class Cast:
    """Layers that read the same tensor, as queries, keys and values do, share one copy of it."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._last: tuple[Tensor, tuple[int, bool], Tensor] | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.dtype == self.dtype or inputs.is_inference():  # which has no version
            return inputs.to(self.dtype)
        state = inputs._version, torch.is_grad_enabled()
        if self._last is None or self._last[0] is not inputs or self._last[1] != state:
            self._last = inputs, state, inputs.to(self.dtype)
        return self._last[2]


class Linear:
    """Stands in for a linear layer's `forward` for as long as its weights do not change."""

    def __init__(self, layer: nn.Module, cast: Cast, sampling: bool, keep: bool) -> None:
        self.layer, self.cast, self.sampling, self.keep = layer, cast, sampling, keep
        self.transposed = isinstance(layer, Conv1D)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.sampling and self.keep and not torch.is_grad_enabled():
            multiply, bias = self._for_sampling
            return multiply(self.cast(inputs), bias)
        weight, bias = self._kept if self.keep else self._working_copy()
        if not torch.is_grad_enabled():
            return product(self.cast(inputs), weight, bias)
        masters = self.layer.weight, self.layer.bias
        options = self.transposed, recipe_of(inputs)
        return LinearProduct.apply(self.cast(inputs), *masters, weight, bias, *options)

    @cached_property
    def _kept(self) -> tuple[Tensor, Tensor | None]:
        return self._working_copy()

    @cached_property
    def _for_sampling(self) -> tuple[SamplingWeight, Tensor | None]:
        weight, bias = self._working_copy()
        return SamplingWeight(weight), bias

    def _working_copy(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.layer.weight, self.layer.bias
        assert isinstance(weight, Tensor) and isinstance(bias, Tensor | None)
        weight = weight.detach().to(self.cast.dtype)
        bias = None if bias is None else bias.detach().to(self.cast.dtype)
        return weight.t() if self.transposed else weight, bias


class Merged:
    """While sampling, layers that read the same tensor are one product, as few rows prefer."""

    def __init__(self, layers: list[Any], cast: Cast) -> None:
        self.cast, self.sizes = cast, [layer.out_features for layer in layers]
        self.weight = packed(torch.cat([x.weight.detach().to(cast.dtype) for x in layers]))
        biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
        self.bias = torch.cat(biases).to(cast.dtype) if biases else None
        self._source: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def __call__(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._source or index not in self._unread:
            outputs = product(self.cast(inputs), self.weight, self.bias)
            self._source = inputs
            self._unread = dict(enumerate(outputs.split_with_sizes(self.sizes, -1)))
        return self._unread.pop(index)


def mergeable(module: nn.Module, dtype: torch.dtype) -> list[Any]:
    """Its layers that, by their names, read the same tensor, and that sampling must copy anyway."""
    children = dict(module.named_children())
    for names in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):
        layers: list[Any] = [children.get(name) for name in names]
        layers = [getattr(layer, "base_layer", layer) for layer in layers]  # under LoRA
        is_plain = all(type(layer) is nn.Linear for layer in layers)
        if is_plain and len({(x.in_features, x.bias is None) for x in layers}) == 1:
            is_in_place = dtype == torch.float32 and decoding.multiplies(layers[0].weight)
            return [] if is_in_place else layers
    return []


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
        recipe: Recipe | None,
    ) -> Tensor:
        ctx.make, sources = recipe or (Tensor.detach, (inputs,))
        ctx.save_for_backward(weight, *(sources if master_weight.requires_grad else ()))
        ctx.transposed = transposed
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *sources = ctx.saved_tensors
        to_inputs = to_weight = to_bias = None
        if ctx.needs_input_grad[0]:
            to_inputs = product(grad, weight.t())
        grad = grad.flatten(0, -2)
        if ctx.needs_input_grad[1]:
            inputs = ctx.make(*sources).to(weight.dtype).flatten(0, -2)
            left, right = (inputs, grad) if ctx.transposed else (grad, inputs)
            to_weight = product(left.t(), right.t())
        if ctx.needs_input_grad[2]:
            to_bias = grad.sum(0)
        return to_inputs, to_weight, to_bias, *[None] * 4
