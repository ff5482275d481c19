"""Merge adapters into the weights a layer at a time, and measure what rounding then loses."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from afterword.model.blocks import ends_of, network_of
from afterword.model.border import Config, Layer, Network
from afterword.model.io.rounding import stochastically_rounded
from afterword.model.patches.saving import float32_parts, merge_unquantised
from afterword.model.precision import mapped, storage

_SAMPLED = 4096  # weights of each tensor that stand for the rest


@dataclass
class Rounding:
    """Measures the share of the squared update that lies in weights which bfloat16 puts back."""

    lost: float = 0.0
    total: float = 0.0

    def note(self, start: Tensor | None, weight: Tensor) -> None:
        if start is None:
            return
        end = sampled(weight)
        if start.shape == end.shape:
            squares = (end - start).double().square() * (weight.numel() / max(len(end), 1))
            self.lost += float(squares[end.bfloat16() == start.bfloat16()].sum())
            self.total += float(squares.sum())

    @property
    def share(self) -> float:
        return self.lost / self.total if self.total else 0.0


def sampled(weight: Tensor) -> Tensor:
    """Copy a few evenly spaced values of a weight. An odd stride does not stay in one column."""
    stride = weight.numel() // _SAMPLED | 1
    values = weight.detach().flatten()[::stride].to("cpu", torch.float32, copy=True)
    mapped.release(weight)
    return values


def plain_tensors(
    network: Network, dtype: torch.dtype, to_nearest: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yield the state of the model as it would be with no adapter, packing or sharding.

    A tied weight comes once. If the model is sharded, every process must go through them all.
    """
    tied, seen = getattr(network, "all_tied_weights_keys", None) or {}, set[int]()
    exact = float32_parts(network)
    originals = {id(weight) for weight in network.parameters()}

    def walk(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
        module = _merged(module, Rounding()) if _is_adapted(module) else module
        for own, weight in storage.own_weights(module).items():
            name, is_repeat = prefix + own, id(weight) in seen
            if is_repeat and name in tied:
                continue
            seen.update({id(weight)} & originals)  # a merged copy's id may be used again
            wanted = torch.float32 if any(part in name for part in exact) else dtype
            is_narrowed = wanted == torch.bfloat16 and weight.dtype == torch.float32
            if is_narrowed and not to_nearest:
                tensor = stochastically_rounded(storage.widened(module, own, torch.float32), name)
            else:
                tensor = storage.widened(module, own, wanted)
            yield name, tensor.to("cpu", wanted, copy=is_repeat).contiguous()
        for own, buffer in module.named_buffers(recurse=False):
            if own not in module._non_persistent_buffers_set:
                yield prefix + own, buffer.to("cpu", copy=True).contiguous()
        for own, child in module._modules.items():
            if child is not None:
                yield from walk(child, f"{prefix}{own}.")

    return walk(network, "")


def flattened(model: Network, dtype: torch.dtype, rounding: Rounding) -> Network:
    """Merge a peft model's adapter into new weights of `dtype`, and return its base model."""
    network: nn.Module = network_of(model)
    untie(network.config, network)

    def replace_children(parent: nn.Module) -> None:
        for name, child in list(parent.named_children()):
            if _is_adapted(child):
                parent._modules[name] = _merged(child, rounding).to(dtype)
            else:
                replace_children(child)

    replace_children(network)
    vars(network).pop("peft_config", None)
    return network


def merged_in_place(model: Network) -> Network:
    """Add a peft model's adapter to the very weights of its base model, and return that."""
    untie(network_of(model).config, model)
    ends = ends_of(model)
    if any(map(_is_adapted, ends)):
        # Merged into tied weights, an adapter on one of the two would change both.
        layer = ends[-1].get_base_layer() if hasattr(ends[-1], "base_layer") else ends[-1]
        layer.weight = nn.Parameter(layer.weight.detach().clone())
    return model.merge_and_unload().requires_grad_(True)


def untie(config: Config, network: Network) -> None:
    """Note in the config if the model's head, once merged, is no longer its embeddings."""
    ends = ends_of(network)
    if len(ends) == 2 and (any(map(_is_adapted, ends)) or ends[0].weight is not ends[1].weight):
        for part in (config, config.get_text_config()):
            if getattr(part, "tie_word_embeddings", False):
                part.tie_word_embeddings = False


def _is_adapted(module: nn.Module) -> bool:
    return "base_layer" in module._modules or hasattr(module, "unload_and_optionally_merge_module")


@torch.no_grad()
def _merged(layer: Layer, rounding: Rounding) -> nn.Module:
    """Return a float32 copy of an adapted layer's base layer, with the adapter merged into it."""
    is_quantised = storage.has_foreign(layer)
    layer = _dense_copy(layer)
    base = layer.get_base_layer() if "base_layer" in layer._modules else layer
    before = {name: sampled(weight) for name, weight in storage.own_weights(base).items()}
    if hasattr(layer, "unload_and_optionally_merge_module"):
        base = layer.unload_and_optionally_merge_module(True, False, None)
    elif is_quantised:
        merge_unquantised(layer)
    else:
        layer.merge()
    for name, weight in storage.own_weights(base).items():
        rounding.note(before.get(name), weight)
    return base


def _dense_copy(layer: nn.Module) -> Layer:
    shared: dict[int, Any] = {id(weight): None for weight in layer.parameters()}  # scales go
    for module in layer.modules():
        if config := vars(module).get("config"):
            shared[id(config)] = config
        for name, weight in storage.own_weights(module).items():
            dense = storage.widened(module, name, torch.float32)
            is_original = weight.dtype == torch.float32
            shared[id(weight)] = nn.Parameter(dense.clone() if is_original else dense, False)
            mapped.release(weight)
    result = copy.deepcopy(layer, shared)
    for module in result.modules():
        storage.set_compact(module, False)
        if type(module).__module__.startswith("bitsandbytes."):
            module.__class__ = nn.Linear
    return result
