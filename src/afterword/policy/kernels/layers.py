"""Fused forms of the norm, the rotary embedding and the gated MLP that many families share."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama

from afterword.policy.kernels.library import call, serve
from afterword.policy.recipes import with_recipe

_NORM_PARTS = 16
# Taken now, before any stand-in.
_ROTARY = {name: getattr(llama, name) for name in ("apply_rotary_pos_emb", "rotate_half")}


def fused_forward(module: Any) -> Callable[[Tensor], Tensor] | None:
    forward = type(module).forward
    if _is_copy(forward, llama.LlamaRMSNorm.forward):
        return partial(_norm, module)
    is_gated = _is_copy(forward, llama.LlamaMLP.forward)
    if is_gated and type(module.act_fn) in (nn.SiLU, SiLUActivation):
        return partial(_mlp, module)
    return None


def fused_functions(model: nn.Module) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """The rotary embedding is no layer, but a function in the file that defines the model."""
    name = "apply_rotary_pos_emb"
    for file in {sys.modules.get(type(module).__module__) for module in model.modules()}:
        if all(_is_copy(getattr(file, x, None), llamas) for x, llamas in _ROTARY.items()):
            yield file, name, partial(_rotary, getattr(file, name))


def _is_copy(function: Any, original: Any) -> bool:
    """transformers copies these from family to family, so the same code means the same formula."""
    ours, theirs = (getattr(_unwrapped(each), "__code__", None) for each in (function, original))
    return ours is not None and theirs is not None and _formula(ours) == _formula(theirs)


def _formula(code: CodeType) -> tuple[Any, ...]:
    return code.co_code, code.co_names, [x for x in code.co_consts if not isinstance(x, str)]


def _unwrapped(function: Any) -> Any:
    """The `kernels` package turns a function that it could replace into a module."""
    if isinstance(function, nn.Module):
        return inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return function


def _norm(module: Any, inputs: Tensor) -> Tensor:
    weight = module.weight
    if weight.dtype != torch.float32 or weight.shape != inputs.shape[-1:]:
        return type(module).forward(module, inputs)
    inputs, epsilon = inputs.float().contiguous(), float(module.variance_epsilon)
    outputs = _applied(_Norm, inputs, weight, epsilon)
    return with_recipe(outputs, partial(_Norm.compute, epsilon=epsilon), inputs, weight)


def _mlp(module: Any, inputs: Tensor) -> Tensor:
    gate = module.gate_proj(inputs).contiguous()
    up = module.up_proj(inputs).to(gate.dtype).contiguous()
    return module.down_proj(with_recipe(_applied(_Gated, gate, up), _Gated.compute, gate, up))


def _rotary(
    original: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *rest: Any, **options: Any
) -> tuple[Tensor, ...]:
    """[B, heads, T, d], with angles of [B, T, d]. Anything else is left to the original."""
    fits = all((len(x), *x.shape[2:]) == cos.shape == sin.shape and serve(x) for x in (query, key))
    if rest or options or not fits or cos.dtype != torch.float32 or cos.requires_grad:
        return original(query, key, cos, sin, *rest, **options)
    angles = cos.contiguous(), sin.contiguous()
    return tuple(
        _applied(_Rotate, x.transpose(1, 2).contiguous(), *angles).transpose(1, 2)
        for x in (query, key)
    )


def _applied(function: Any, *arguments: Any) -> Tensor:
    """While decoding, autograd's bookkeeping would take longer than the kernel."""
    return (function.apply if torch.is_grad_enabled() else function.compute)(*arguments)


def _typed(name: str, dtype: torch.dtype) -> str:
    return f"{name}_{str(dtype).removeprefix('torch.')}"


class _Norm(torch.autograd.Function):
    @staticmethod
    def compute(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        outputs, width = torch.empty_like(inputs), len(weight)
        call("norm", inputs, weight, outputs, inputs.numel() // width, width, epsilon)
        return outputs

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.epsilon = epsilon
        return _Norm.compute(inputs, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        to_inputs, to_weight = torch.empty_like(inputs), weight.new_zeros(_NORM_PARTS, len(weight))
        sizes = _NORM_PARTS, inputs.numel() // len(weight), len(weight), ctx.epsilon
        call("norm_back", inputs, weight, grad.contiguous(), to_inputs, to_weight, *sizes)
        return to_inputs, to_weight.sum(0), None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def compute(inputs: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        outputs = torch.empty_like(inputs, dtype=torch.float32)
        rows, length, *vectors = inputs.shape
        call(_typed("rotate", inputs.dtype), inputs, cos, sin, outputs, rows * length, *vectors)
        return outputs

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles, ctx.dtype = (cos, sin), inputs.dtype
        return _Rotate.compute(inputs, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        to_inputs = grad.new_empty(grad.shape, dtype=ctx.dtype)
        rows, length, *vectors = grad.shape
        tensors = grad.contiguous(), *ctx.angles, to_inputs
        call(_typed("rotate_back", ctx.dtype), *tensors, rows * length, *vectors)
        return to_inputs, None, None


class _Gated(torch.autograd.Function):
    @staticmethod
    def compute(gate: Tensor, up: Tensor) -> Tensor:
        outputs = torch.empty_like(gate)
        call(_typed("gated", gate.dtype), gate, up, outputs, gate.numel())
        return outputs

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _Gated.compute(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        gate, up = ctx.saved_tensors
        results = torch.empty_like(gate), torch.empty_like(up)
        call(_typed("gated_back", gate.dtype), gate, up, grad.contiguous(), *results, gate.numel())
        return results
