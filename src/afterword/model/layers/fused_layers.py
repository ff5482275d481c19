"""Give a back end's kernels the RMS norm, rotary embedding and SwiGLU that many families share."""

from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from afterword.model.border import AutogradContext, Layer
from afterword.model.layers.recompute import recomputable
from afterword.model.patches.llama import is_rms_norm, is_swiglu, rotary_rebinding
from afterword.model.patches.rebinding import Rebindings
from afterword.model.patches.scope import Patch

KERNEL_DTYPES = (torch.float32, torch.bfloat16)


class LayerKernels(Protocol):
    """A back end's kernels. They take any strides and `KERNEL_DTYPES`, and compute in float32."""

    def norm(self, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor: ...

    def norm_backward(
        self, inputs: Tensor, weight: Tensor, grad: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]: ...

    def rotate(self, inputs: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate [B, T, heads, d] by float32 angles of [B, T, d]."""

    def rotate_backward(
        self, grad: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype
    ) -> Tensor: ...

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor: ...

    def swiglu_backward(self, gate: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]: ...


def fused_patches(
    model: nn.Module, kernels: LayerKernels, without: Container[str] = ()
) -> Iterator[Patch]:
    """Yield a patch for each norm and MLP whose code is the same as Llama's.

    `without` names those of "norm" and "SwiGLU" that are left to the model.
    """
    for module in model.modules():
        if is_rms_norm(module) and "norm" not in without:
            yield Patch(module, "forward", partial(_norm, kernels, module))
        elif is_swiglu(module) and "SwiGLU" not in without:
            yield Patch(module, "forward", partial(_mlp, kernels, module))


def fused_rotation(kernels: LayerKernels) -> Rebindings:
    return rotary_rebinding(partial(_rotary, kernels))


def _norm(kernels: LayerKernels, module: Layer, inputs: Tensor) -> Tensor:
    weight, epsilon = module.weight, float(module.variance_epsilon)
    if weight.dtype != torch.float32 or weight.shape != inputs.shape[-1:]:
        return type(module).forward(module, inputs)
    if not torch.is_grad_enabled():  # in decoding, autograd would take longer than the kernel
        return kernels.norm(inputs, weight, epsilon)
    outputs = _Norm.apply(kernels, inputs, weight, epsilon)
    return recomputable(outputs, partial(kernels.norm, epsilon=epsilon), inputs, weight)


def _mlp(kernels: LayerKernels, module: Layer, inputs: Tensor) -> Tensor:
    gate = module.gate_proj(inputs)
    up = module.up_proj(inputs).to(gate.dtype)
    if not torch.is_grad_enabled():
        return module.down_proj(kernels.swiglu(gate, up))
    gated = _SwiGLU.apply(kernels, gate, up)
    return module.down_proj(recomputable(gated, kernels.swiglu, gate, up))


def _rotary(
    kernels: LayerKernels,
    original: Callable[..., tuple[Tensor, ...]],
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    *rest: Any,
    **options: Any,
) -> tuple[Tensor, ...]:
    """Rotate [B, heads, T, d] by angles of [B, T, d]. Anything else is left to the original."""
    fits = all(
        (len(x), *x.shape[2:]) == cos.shape == sin.shape and x.dtype in KERNEL_DTYPES
        for x in (query, key)
    )
    if rest or options or not fits or cos.dtype != torch.float32 or cos.requires_grad:
        return original(query, key, cos, sin, *rest, **options)
    rotate = partial(_Rotate.apply, kernels) if torch.is_grad_enabled() else kernels.rotate
    angles = cos.contiguous(), sin.contiguous()
    return tuple(rotate(x.transpose(1, 2), *angles).transpose(1, 2) for x in (query, key))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext, kernels: LayerKernels, inputs: Tensor, weight: Tensor, epsilon: float
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.kernels, ctx.epsilon = kernels, epsilon
        return kernels.norm(inputs, weight, epsilon)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernels.norm_backward(*ctx.saved_tensors, grad, ctx.epsilon), None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext, kernels: LayerKernels, inputs: Tensor, cos: Tensor, sin: Tensor
    ) -> Tensor:
        ctx.kernels, ctx.angles, ctx.dtype = kernels, (cos, sin), inputs.dtype
        return kernels.rotate(inputs, cos, sin)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.kernels.rotate_backward(grad, *ctx.angles, ctx.dtype), None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, kernels: LayerKernels, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.kernels = kernels
        return kernels.swiglu(gate, up)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernels.swiglu_backward(*ctx.saved_tensors, grad)
