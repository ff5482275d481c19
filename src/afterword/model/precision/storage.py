"""Store a layer's frozen matrices in bfloat16 or nf4, and widen them for one call at a time.

Such a layer is compact. It keeps its class, and computes as a float32 layer with rounded weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Conv1D

from afterword.model.border import AutogradContext, Layer
from afterword.model.patches.loading import dequantised_bnb
from afterword.model.precision import mapped, nf4
from afterword.settings.model import FrozenPrecision

_SCALES = "_absmax"  # ends the name of a packed matrix's scales
_COMPACT = "afterword_compact"
_EXPERTS = ("gate_up_proj", "up_proj", "down_proj")
_NARROWEST = 16  # a thinner matrix saves nothing, and models tend to read such ones directly


def is_compact(module: nn.Module) -> bool:
    return _COMPACT in vars(module)


def is_foreign(weight: object) -> bool:
    """Whether the weight came quantised by bitsandbytes or torchao."""
    return type(weight).__module__.startswith(("bitsandbytes.", "torchao."))


def is_torchao(weight: object) -> bool:
    return type(weight).__module__.startswith("torchao.")


def own_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the module's own parameters, without the scales of packed ones."""
    found = module._parameters.items()
    return {name: x for name, x in found if x is not None and not name.endswith(_SCALES)}


def is_matrix(module: nn.Module, name: str, weight: Tensor) -> bool:
    """Whether this weight of the module is one that can be compact."""
    if isinstance(module, nn.Linear | Conv1D | nn.Embedding):
        is_packed = is_foreign(weight) or weight.dtype == torch.uint8
        return name == "weight" and (is_packed or min(weight.shape) >= _NARROWEST)
    return name in _EXPERTS and weight.ndim == 3


def matrix_names(module: nn.Module) -> list[str]:
    return [name for name, x in own_weights(module).items() if is_matrix(module, name, x)]


def widened(module: nn.Module, name: str, dtype: torch.dtype, expert: int | None = None) -> Tensor:
    """Return a weight, or one expert's, as a plain tensor. A sharded one is gathered."""
    weight = getattr(module, name)
    if is_foreign(weight):
        dense = weight.dequantize() if is_torchao(weight) else dequantised_bnb(module, weight)
        return dense.detach().to(dtype)
    if weight.dtype == torch.uint8:
        return nf4.unpack(
            _part(weight, expert), _part(getattr(module, name + _SCALES), expert), dtype
        )
    return _part(weight, expert).to(dtype)


def whole(tensor: Any) -> Tensor:
    """Detach a tensor, and gather it if it is sharded, which every process must then do."""
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    """Gather the weights that train onto the CPU. If they are sharded, every process must."""
    named = model.named_parameters()
    return {name: whole(x).cpu().contiguous() for name, x in named if x.requires_grad}


def has_foreign(model: nn.Module) -> bool:
    return any(map(is_foreign, model.parameters()))


def store(
    module: nn.Module, precision: FrozenPrecision, device: torch.device, copy: bool = False
) -> None:
    """Convert the module's own matrices to `precision`, and its other weights to float32.

    With `copy`, even those that need no conversion get memory of their own.
    """
    matrices = matrix_names(module)
    for name, weight in own_weights(module).items():
        if is_foreign(weight) or not weight.is_floating_point():
            continue
        is_narrow = name in matrices and precision != "fp32"
        dtype = torch.bfloat16 if is_narrow else torch.float32
        if is_narrow and precision == "nf4" and nf4.can_pack(weight):
            for suffix, part in zip(("", _SCALES), nf4.pack(weight, device), strict=True):
                module.register_parameter(name + suffix, nn.Parameter(part, requires_grad=False))
            mapped.release(weight)
        elif copy or weight.dtype != dtype:
            converted = weight.detach().to(dtype, copy=True)
            mapped.release(weight)
            weight.data = converted
    set_compact(module, any(_needs_widening(getattr(module, name)) for name in matrices))


def set_compact(module: nn.Module, compact: bool) -> None:
    """Give the module the forward that widens its matrices, or take that away."""
    if is_compact(module) and not compact:
        del vars(module)[_COMPACT], vars(module)["forward"]
    elif compact:
        forward: Callable[..., Any] = _swapping_forward
        if isinstance(module, nn.Embedding):
            forward = _embedding_forward
        elif type(module) in (nn.Linear, Conv1D) or is_foreign(getattr(module, "weight", None)):
            forward = _linear_forward
        vars(module).update({_COMPACT: True, "forward": partial(forward, module)})


def widen_under(wrapper: nn.Module) -> None:
    """Make peft's wrapper of a bare parameter add its update to float32 weights."""
    vars(wrapper).update({_COMPACT: True, "forward": partial(_swapping_forward, wrapper)})


@contextmanager
def swapped(module: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """Put other tensors in the place of some of the module's parameters, for a while."""
    earlier = {name: module._parameters[name] for name in weights}
    module._parameters.update({name: nn.Parameter(x, False) for name, x in weights.items()})
    try:
        yield
    finally:
        module._parameters.update(earlier)


class FrozenMatmul(torch.autograd.Function):
    """`F.linear` by a weight that is made again for the backward pass, and so is not kept."""

    @staticmethod
    def forward(ctx: AutogradContext, inputs: Tensor, weight: Callable[[], Tensor]) -> Tensor:
        ctx.weight = weight
        return F.linear(inputs, weight())

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.weight(), None


def _part(tensor: Tensor, expert: int | None) -> Tensor:
    return whole(tensor) if expert is None else whole(tensor)[expert]


def _needs_widening(weight: Tensor) -> bool:
    return weight.dtype != torch.float32 or is_foreign(weight)


def _compute_dtype(device: torch.device) -> torch.dtype:
    is_autocast = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_autocast else torch.float32


def _linear_forward(layer: Layer, inputs: Tensor) -> Tensor:
    if not _needs_widening(layer.weight):
        return type(layer).forward(layer, inputs)
    dtype = _compute_dtype(inputs.device)

    def weight() -> Tensor:
        matrix = widened(layer, "weight", dtype)
        return matrix.t() if isinstance(layer, Conv1D) else matrix

    outputs = FrozenMatmul.apply(inputs.to(dtype), weight)
    return outputs if layer.bias is None else outputs + layer.bias.to(dtype)


def _embedding_forward(layer: Layer, *arguments: Any, **options: Any) -> Tensor:
    return type(layer).forward(layer, *arguments, **options).float()


def _swapping_forward(module: Layer, *arguments: Any, **options: Any) -> Any:
    """Run a layer whose arithmetic we do not know, with widened weights in place of its own."""
    layer = module.get_base_layer() if hasattr(module, "get_base_layer") else module
    names = [name for name in matrix_names(layer) if _needs_widening(getattr(layer, name))]
    if not names:
        return type(module).forward(module, *arguments, **options)
    dtype = _compute_dtype(getattr(layer, names[0]).device) if layer is module else torch.float32

    def run(*arguments: Any) -> Any:
        with swapped(layer, {name: widened(layer, name, dtype) for name in names}):
            return type(module).forward(module, *arguments, **options)

    if torch.is_grad_enabled() and getattr(layer, names[0]).dtype != dtype:
        return checkpoint(run, *arguments, use_reentrant=False)  # or autograd keeps the copies
    return run(*arguments)
