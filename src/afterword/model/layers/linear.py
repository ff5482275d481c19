"""Linear layers that multiply by a working copy of their weights, in the chosen precision."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import Conv1D

from afterword.model.border import AutogradContext, Layer
from afterword.model.layers.recompute import Recompute, recompute_of
from afterword.model.precision.storage import is_compact, widened

Multiplier = Callable[[Tensor, Tensor | None], Tensor]  # from inputs and a bias, by one weight


class Matmuls(Protocol):
    """The part of a back end that linear layers use."""

    def matmul(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def sampling_weight(self, weight: Tensor) -> Multiplier: ...


def is_linear(module: nn.Module) -> bool:
    """Whether it is a plain linear layer. Subclasses, such as quantised ones, are left alone."""
    return type(module) in (nn.Linear, Conv1D)


class Cast:
    """Casts layers' inputs. Those that read one tensor, as q, k and v do, share one copy of it."""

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
    """Replaces a linear layer's `forward` for as long as its weights do not change."""

    def __init__(
        self, layer: nn.Module, backend: Matmuls, cast: Cast, sampling: bool, keep: bool
    ) -> None:
        self.layer, self.backend, self.cast = layer, backend, cast
        # A copy of a compact layer's weight would take the memory that it is meant to save.
        self.sampling, self.keep = sampling, keep and not is_compact(layer)
        self.transposed = isinstance(layer, Conv1D)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.sampling and self.keep and not torch.is_grad_enabled():
            multiply, bias = self.for_sampling
            return multiply(self.cast(inputs), bias)
        weight, bias = self._kept if self.keep else (self._working_weight, self._working_bias())
        if not torch.is_grad_enabled():
            return self.backend.matmul(self.cast(inputs), _made(weight), bias)
        masters = self.layer.weight, self.layer.bias
        options = self.backend, self.transposed, recompute_of(inputs)
        return WorkingMatmul.apply(self.cast(inputs), *masters, weight, bias, *options)

    @cached_property
    def _kept(self) -> tuple[Tensor, Tensor | None]:
        return self._working_weight(), self._working_bias()

    @cached_property
    def for_sampling(self) -> tuple[Multiplier, Tensor | None]:
        return self.backend.sampling_weight(self._working_weight()), self._working_bias()

    def _working_weight(self) -> Tensor:
        weight = widened(self.layer, "weight", self.cast.dtype)
        return weight.t() if self.transposed else weight

    def _working_bias(self) -> Tensor | None:
        bias = self.layer.bias
        return bias.detach().to(self.cast.dtype) if isinstance(bias, Tensor) else None


class MergedLinear:
    """Runs layers that read the same tensor as one matmul, which is faster on a few tokens."""

    def __init__(self, layers: list[Layer], backend: Matmuls, cast: Cast) -> None:
        self.cast, self.sizes = cast, [layer.out_features for layer in layers]
        weights = [layer.weight.detach().to(cast.dtype) for layer in layers]
        self.multiply = backend.sampling_weight(torch.cat(weights))
        biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
        self.bias = torch.cat(biases).to(cast.dtype) if biases else None
        self._source: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def __call__(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._source or index not in self._unread:
            outputs = self.multiply(self.cast(inputs), self.bias)
            self._source = inputs
            self._unread = dict(enumerate(outputs.split_with_sizes(self.sizes, -1)))
        return self._unread.pop(index)


def mergeable(module: nn.Module) -> list[Layer]:
    """Return the module's linear layers that, by their names, read the same tensor."""
    children = dict(module.named_children())
    for names in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):
        layers: list[Layer] = [children.get(name) for name in names]
        layers = [getattr(layer, "base_layer", layer) for layer in layers]  # under LoRA
        is_plain = all(type(layer) is nn.Linear and not is_compact(layer) for layer in layers)
        if is_plain and len({(x.in_features, x.bias is None) for x in layers}) == 1:
            return layers
    return []


class WorkingMatmul(torch.autograd.Function):
    """Computes with the working copy, and sends the gradient to the master weights.

    A copy that is given as a function is made again in the backward pass, and is not kept.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        inputs: Tensor,
        master_weight: Tensor,
        master_bias: Tensor | None,
        weight: Tensor | Callable[[], Tensor],
        bias: Tensor | None,
        backend: Matmuls,
        transposed: bool,
        recompute: Recompute | None,
    ) -> Tensor:
        ctx.recompute, sources = recompute or (Tensor.detach, (inputs,))
        kept, ctx.make = (weight, None) if isinstance(weight, Tensor) else (None, weight)
        ctx.save_for_backward(kept, *(sources if master_weight.requires_grad else ()))
        ctx.backend, ctx.transposed = backend, transposed
        # It may be a view, which autograd would not let the model change in place.
        return backend.matmul(inputs, _made(weight), bias).detach()

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *sources = ctx.saved_tensors
        grad_inputs = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_inputs = ctx.backend.matmul(grad, _made(ctx.make or weight).t())
        grad = grad.flatten(0, -2)
        if ctx.needs_input_grad[1]:
            inputs = ctx.recompute(*sources).to(grad.dtype).flatten(0, -2)
            left, right = (inputs, grad) if ctx.transposed else (grad, inputs)
            grad_weight = ctx.backend.matmul(left.t(), right.t())
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0)
        return grad_inputs, grad_weight, grad_bias, *[None] * 5


def _made(weight: Tensor | Callable[[], Tensor]) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight()
