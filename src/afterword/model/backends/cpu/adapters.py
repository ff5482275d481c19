"""LoRA in training passes, where an adapter adds to its layer's results in place.

peft makes three more tensors of the outputs' size, which on a CPU costs more than its matmuls do.
"""

import torch
from torch import Tensor

from afterword.model.backends.cpu.matmul import matmul
from afterword.model.border import AutogradContext, Layer
from afterword.model.layers.linear import Cast
from afterword.model.layers.recompute import Recompute, recompute_of


def adapted(layer: Layer, cast: Cast, inputs: Tensor) -> Tensor:
    """Replace the `forward` of a layer that has a plain adapter."""
    (name,) = (name for name in layer.active_adapters if name in layer.lora_A)
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    if any(part.dtype not in (torch.float32, cast.dtype) for part in (inputs, down, up)):
        return type(layer).forward(layer, inputs)
    inputs, low = _Down.apply(cast(inputs), down.to(cast.dtype), recompute_of(inputs))
    return _AddUp.apply(layer.base_layer(inputs), low, up.to(cast.dtype), layer.scaling[name])


class _Down(torch.autograd.Function):
    """Applies the first factor, and passes the inputs on to the base layer.

    It so receives the gradient that the base layer makes for it alone, and can add to that.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext, inputs: Tensor, down: Tensor, recompute: Recompute | None
    ) -> tuple[Tensor, Tensor]:
        ctx.recompute, sources = recompute or (Tensor.detach, (inputs,))
        ctx.save_for_backward(down, *(sources if down.requires_grad else ()))
        passed = inputs.view_as(inputs)
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(passed)
        return passed, matmul(inputs.flatten(0, -2), down.detach())

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor, grad_low: Tensor) -> tuple[Tensor | None, ...]:
        down, *sources = ctx.saved_tensors
        grad_inputs = grad_down = None
        if ctx.needs_input_grad[0]:
            grad_inputs = grad.contiguous()
            grad_inputs.view(len(grad_low), -1).addmm_(grad_low, down)
        if ctx.needs_input_grad[1]:
            grad_down = grad_low.t() @ ctx.recompute(*sources).to(down.dtype).flatten(0, -2)
        return grad_inputs, grad_down, None


class _AddUp(torch.autograd.Function):
    """Applies the second factor, and adds the result to the base layer's outputs."""

    @staticmethod
    def forward(
        ctx: AutogradContext, outputs: Tensor, low: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        outputs.view(len(low), -1).addmm_(low, up.t(), alpha=scale)
        ctx.mark_dirty(outputs)
        ctx.save_for_backward(low, up)
        ctx.scale = scale
        return outputs

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        low, up = ctx.saved_tensors
        flat = grad.flatten(0, -2)
        grad_low = matmul(flat, up.detach().t()) * ctx.scale
        grad_up = (low.t() @ flat).t() * ctx.scale if ctx.needs_input_grad[2] else None
        return grad, grad_low, grad_up, None
