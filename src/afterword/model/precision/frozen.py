"""Decide the precision in which each layer of a model is held, and put it so."""

import copy
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from afterword.model.blocks import blocks_of, ends_of, network_of, towers_of
from afterword.model.border import Network
from afterword.model.precision import mapped, storage
from afterword.settings.model import FrozenPrecision

_PENDING = "afterword_pending"  # the precision that a layer is to get when it is sharded


def hold(
    model: Network, precision: FrozenPrecision, device: torch.device, lazily: bool = False
) -> None:
    """Put the frozen matrices in `precision` and all other weights in float32, on the device.

    With `lazily`, the layers' matrices stay as their files have them, until `settle`.
    """
    network = network_of(model)
    ends = {part for end in ends_of(network) for part in end.modules()}
    towers = {part for tower in towers_of(network).values() for part in tower.modules()}
    for path, module in model.named_modules():
        matrices = [getattr(module, name) for name in storage.matrix_names(module)]
        is_end = module in ends or isinstance(module, nn.Embedding)
        own = precision
        if any(x.requires_grad for x in matrices) or _stays_float32(path):
            own = "fp32"
        elif own == "nf4" and (is_end or module in towers):
            own = "bf16"
        if is_end and any(map(storage.is_foreign, matrices)):  # the fast path reads these itself
            dtype = torch.float32 if own == "fp32" else torch.bfloat16
            module.weight = nn.Parameter(storage.widened(module, "weight", dtype), False)
        if lazily and matrices and not is_end:
            vars(module)[_PENDING] = own
            storage.set_compact(module, True)
        else:
            storage.store(module, own, device)
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point():
                module._buffers[name] = buffer.float()
    for module in model.modules():
        if "parameter_name" in vars(module) and storage.is_compact(module.get_base_layer()):
            storage.widen_under(module)
    nn.Module.to(model, device)  # transformers' own refuses a quantised model


def settle(part: nn.Module, device: torch.device) -> None:
    """Give a part of a lazily held model its precision, and memory of its own."""
    for module in part.modules():
        if precision := vars(module).pop(_PENDING, None):
            storage.store(module, precision, device, copy=True)


@contextmanager
def paged_out(network: nn.Module) -> Iterator[None]:
    """While a lazily held model runs, drop each block's pages once it has computed."""

    def release(block: nn.Module, *_: object) -> None:
        for weight in block.parameters():
            mapped.release(weight)

    with ExitStack() as stack:
        for block in blocks_of(network, "shard"):
            stack.enter_context(block.register_forward_hook(release))
        yield


def twin_of(model: nn.Module, trains: bool) -> Network:
    """Copy a model's modules and share its memory, so that `hold` leaves the original as it is.

    The parameters that train are the same objects in both.
    """
    shared = {
        id(x): x if storage.is_foreign(x) or (trains and x.requires_grad) else mapped.alias(x)
        for x in model.parameters()
    }
    return copy.deepcopy(model, shared)


def frozen_copy(policy: Any, precision: FrozenPrecision) -> Any:
    """Copy a policy as it is. It shares the weights that do not train.

    Unless `precision` is fp32, a copied matrix is bfloat16 where that changes no result.
    """
    modules = list(policy.modules())
    own = [x for x in modules if _PENDING in vars(x) or _trains(x)]
    shared: dict[int, Any] = {id(x): x for x in (policy.codec, *policy.parameters())}
    shared |= {id(x): mapped.alias(x) for module in own for x in module.parameters(recurse=False)}
    result = copy.deepcopy(policy, shared)
    narrow = set() if precision == "fp32" else rounded_anyway(policy)
    for module in own:
        if _PENDING not in vars(module):
            is_narrow = module in narrow or storage.is_compact(module)
            storage.store(shared[id(module)], "bf16" if is_narrow else "fp32", policy.device, True)
        elif module in narrow:
            vars(shared[id(module)])[_PENDING] = "bf16"
    return result


def frozen_checksum(model: nn.Module, precision: FrozenPrecision) -> int:
    """Checksum the frozen weights, before `hold`, so that it is the same on any device."""
    checksum, dtype = 0, torch.float32 if precision == "fp32" else torch.bfloat16
    for weight in model.parameters():
        if not weight.requires_grad:
            values = (weight.dequantize() if storage.is_torchao(weight) else weight.data).flatten()
            for part in values.split(2**22):
                part = part.to("cpu", dtype if part.is_floating_point() else None).contiguous()
                checksum = zlib.crc32(part.view(torch.uint8).numpy().data, checksum)
            mapped.release(weight)
    return checksum


def _stays_float32(path: str) -> bool:
    """Whether it is part of an adapter, or a router, where rounding would choose other experts."""
    parts = path.removesuffix(".base_layer").split(".")
    is_adapter = any(part.startswith(("lora_", "modules_to_save")) for part in parts)
    return is_adapter or parts[-1] in ("gate", "router")


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters(recurse=False))


def rounded_anyway(policy: Any) -> set[nn.Module]:
    """Find the layers that train, whose matrices give the same results from bfloat16."""
    ends = {part for end in ends_of(policy.network) for part in end.modules()}
    return {
        module
        for path, module in policy.named_modules()
        if (names := storage.matrix_names(module))
        and _trains(module)
        and not (module in ends or isinstance(module, nn.Embedding) or _stays_float32(path))
        and (policy.dtype == torch.bfloat16 or all(_is_exact(getattr(module, x)) for x in names))
    }


def _is_exact(weight: Tensor) -> bool:
    is_exact = not weight.is_meta and weight.detach().bfloat16().to(weight.dtype).equal(weight)
    mapped.release(weight)
    return is_exact
