"""The bytes of models' weights, and of the working copies that matmuls read."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers import Conv1D

from afterword.model.backends.reference.backend import Backend
from afterword.model.blocks import blocks_of, ends_of
from afterword.model.layers.linear import is_linear
from afterword.model.policy import Policy
from afterword.model.precision.storage import is_compact, is_torchao, matrix_names

_FEW_SEQUENCES = 32  # to decode more at once, a CPU packs a copy of each weight


def distinct(modules: Iterable[nn.Module | None]) -> list[Tensor]:
    """List the modules' weights. Those that they share count once."""
    return list({id(x): x for m in modules if m is not None for x in m.parameters()}.values())


def size(weights: Iterable[Tensor]) -> int:
    return sum(map(_bytes, weights))


def reward_bytes(models: Iterable[nn.Module], backend: Backend) -> int:
    """Count reward models. On the meta device they are as stored, which a CPU would widen."""
    least = getattr(backend.reward_dtype, "itemsize", 0)
    return sum(x.numel() * max(x.itemsize, least * x.is_meta) for x in distinct(models))


def training_copies(policy: Policy, keeps: bool) -> int:
    """Count the copies in the matmuls' precision: the head's, and the layers' if they are kept."""
    width, total, largest = policy.dtype.itemsize, 0, 0
    for layer, count, is_head in _matrices(policy):
        if layer.weight.dtype != policy.dtype:
            is_kept = is_head or (keeps and not is_compact(layer))
            total += is_kept * count * width
            largest = max(largest, (not is_kept) * count * width)
    total += keeps * _cast_experts(policy)
    return total + 2 * largest  # one is widened at a time, and unpacking it needs another


def sampling_copies(policy: Policy, backend: Backend, sequences: int) -> int:
    """Count the copies that are cast, merged, transposed or packed for decoding."""
    is_cpu, total, largest = backend.device.type == "cpu", 0, 0
    for layer, count, is_head in _matrices(policy):
        largest = max(largest, count * (not is_head))
        if is_head or not is_compact(layer):
            is_merged = backend.merges_weights and not is_head
            is_changed = layer.weight.dtype != policy.dtype or isinstance(layer, Conv1D)
            total += count * ((is_changed or is_merged) + (is_cpu and sequences > _FEW_SEQUENCES))
    return (total + 2 * largest) * policy.dtype.itemsize + _cast_experts(policy)


def lasting_copies(policy: Policy) -> int:
    """Count the layers' copies that a decoding step reads on a GPU, at most."""
    counts = (n for layer, n, is_head in _matrices(policy) if not (is_head or is_compact(layer)))
    return sum(counts) * policy.dtype.itemsize


def gathered(policy: Policy) -> list[Tensor]:
    """List the weights that are whole at one time under `shard`: the ends, and two layers."""
    return distinct([*ends_of(policy.network), *blocks_of(policy.network, "shard")[-2:]])


def _bytes(weight: Any) -> int:
    """Count a weight whole, even if it is sharded. torchao's `nbytes` is the unquantised size."""
    if not is_torchao(weight):
        return weight.numel() * weight.itemsize
    return size(getattr(weight, name) for name in weight.__tensor_flatten__()[0])


def _cast_experts(policy: Policy) -> int:
    """Count the working copies of experts. Compact ones are widened one at a time."""
    layers = (layer for layer in policy.network.modules() if not is_compact(layer))
    stacks = (getattr(layer, name) for layer in layers for name in matrix_names(layer))
    cast = (x for x in stacks if x.ndim == 3 and x.dtype != policy.dtype)
    return sum(x.numel() for x in cast) * policy.dtype.itemsize


def _matrices(policy: Policy) -> Iterator[tuple[nn.Linear, int, bool]]:
    """Yield each linear layer, its number of weights, and whether it is the output head."""
    head = getattr(policy.network, "get_output_embeddings", lambda: None)()
    for layer in filter(is_linear, policy.network.modules()):
        # An nf4 matrix has two weights in each of its elements.
        yield layer, layer.weight.numel() * (2 if layer.weight.itemsize == 1 else 1), layer is head
