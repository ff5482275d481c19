"""Linear layers that multiply by a working copy of their weights, in the chosen precision."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import Conv1D

from afterword.model.border import AutogradContext
from afterword.model.layers.recompute import Recompute, recompute_of
from afterword.model.precision.storage import is_compact, widened

Multiplier = Callable[[Tensor, Tensor | None], Tensor]  # from inputs and a bias, by one weight


class Matmuls(Protocol):
    """The part of a back end that linear layers use."""

    def matmul(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def sampling_weight(self, weight: Tensor) -> Multiplier: ...

    def lasting(self, key: Hashable, copy: Tensor) -> Tensor: ...

    def add_adapters(self, products: Tensor, up: Tensor, scales: Tensor) -> Tensor: ...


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
        weight, bias = self._working_weight(), self._working_bias()
        if weight.dtype != self.layer.weight.dtype:  # otherwise it is the weight itself
            weight = self.backend.lasting((self.layer, "weight"), weight)
        if bias is not None:
            bias = self.backend.lasting((self.layer, "bias"), bias)
        return self.backend.sampling_weight(weight), bias

    def _working_weight(self) -> Tensor:
        weight = widened(self.layer, "weight", self.cast.dtype)
        return weight.t() if self.transposed else weight

    def _working_bias(self) -> Tensor | None:
        bias = self.layer.bias
        return bias.detach().to(self.cast.dtype) if isinstance(bias, Tensor) else None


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
