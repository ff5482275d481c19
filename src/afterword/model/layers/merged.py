"""Sampling's layers that read the same tensor, run as one matmul, with their adapters if any."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afterword.model.border import Layer
from afterword.model.layers.adapters import factors_of, has_plain_adapter
from afterword.model.layers.linear import Cast, Matmuls
from afterword.model.patches.fsdp import is_sharded
from afterword.model.precision.mapped import is_alias
from afterword.model.precision.storage import is_compact

RANK_STEP = 16  # the adapters' rows are padded to a multiple, which keeps a matmul's rows aligned
_SIBLINGS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_HOME = "afterword_home"


def merged_forwards(
    model: nn.Module, backend: Matmuls, cast: Cast
) -> Iterator[tuple[nn.Module, Callable[..., Tensor]]]:
    """Yield each layer that is merged with its siblings or its adapter, and its new `forward`."""
    for module in model.modules():
        for layers in _groups(module):
            bases = [_base(layer) for layer in layers]
            if any(type(x) is not nn.Linear for x in bases):
                continue
            if len({(x.in_features, x.bias is None) for x in bases}) > 1:
                continue
            # A copy of a compact layer's weight would take the memory that it is meant to save.
            may_copy = not any(map(is_compact, bases))
            may_move = all(_may_move(x, cast.dtype) for x in bases)
            adapted = [layer for layer in layers if layer is not _base(layer)]
            if adapted and all(map(has_plain_adapter, adapted)) and (may_move or may_copy):
                merged: MergedLinear = MergedAdapters(layers, backend, cast, may_move)
            elif len(bases) > 1 and may_move and is_sharded(module):  # they are copies already
                merged = MergedLinear(bases, backend, cast, moves=True)
            elif len(bases) > 1 and may_copy:
                merged = MergedLinear(bases, backend, cast, moves=False)
            else:
                continue
            yield from ((x, partial(merged, index)) for index, x in enumerate(merged.layers))


class MergedLinear:
    """Runs layers that read the same tensor as one matmul, which is faster on a few tokens.

    Its weight is a copy of theirs or, with `moves`, their new home, which takes no more memory.
    """

    def __init__(
        self,
        layers: list[Layer],
        backend: Matmuls,
        cast: Cast,
        moves: bool,
        more_rows: Tensor | None = None,
    ) -> None:
        self.layers, self.backend, self.cast = layers, backend, cast
        self.bases = [_base(layer) for layer in layers]
        self.sizes = [layer.out_features for layer in self.bases]
        weights = [layer.weight for layer in self.bases]
        more_rows = weights[0].detach()[:0] if more_rows is None else more_rows
        if moves:
            weight = _home(weights, len(more_rows), id(layers[0]))
            weight[sum(self.sizes) :] = more_rows
        else:
            weight = self._lasting("weight", self._joined([*weights, more_rows]))
        self.multiply = backend.sampling_weight(weight)
        self.bias: Tensor | None = None
        if self.bases[0].bias is not None:
            bias = self._joined([layer.bias for layer in self.bases])
            self.bias = self._lasting("bias", F.pad(bias, (0, len(weight) - len(bias))))
        self._source: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def __call__(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._source or index not in self._unread:
            outputs = self._outputs(self.cast(inputs))
            self._source = inputs
            self._unread = dict(enumerate(outputs.split_with_sizes(self.sizes, -1)))
        result = self._unread.pop(index)
        if not self._unread:
            self._source = None  # or every layer's input would be held until the next pass
        return result

    def _outputs(self, inputs: Tensor) -> Tensor:
        return self.multiply(inputs, self.bias)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return torch.cat([part.detach().to(self.cast.dtype) for part in parts])

    def _lasting(self, name: str, tensor: Tensor) -> Tensor:
        return self.backend.lasting((self.layers[0], "merged", name), tensor)


class MergedAdapters(MergedLinear):
    """The same under LoRA. The adapters' first factors are more rows of the matmul's weight.

    One more kernel then applies their second factors. No weight is changed, and so none is rounded.
    """

    def __init__(self, layers: list[Layer], backend: Matmuls, cast: Cast, moves: bool) -> None:
        downs, ups, scales = zip(*map(_factors, layers), strict=True)
        padding = 0, 0, 0, -sum(map(len, downs)) % RANK_STEP
        super().__init__(layers, backend, cast, moves, F.pad(torch.cat(downs), padding))
        up = F.pad(torch.block_diag(*ups).to(cast.dtype), padding)
        self.up = self._lasting("up", up.contiguous())
        self.scales = self._lasting("scales", torch.cat(scales))

    def __call__(self, index: int, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            layer = self.layers[index]
            return type(layer).forward(layer, inputs)
        return super().__call__(index, inputs)

    def _outputs(self, inputs: Tensor) -> Tensor:
        return self.backend.add_adapters(super()._outputs(inputs), self.up, self.scales)


def _groups(module: nn.Module) -> Iterator[list[Layer]]:
    """Yield the children that, by their names, read the same tensor, and each other one alone."""
    children = dict(module.named_children())
    for names in _SIBLINGS:
        if all(name in children for name in names):
            yield [children.pop(name) for name in names]
    yield from ([child] for child in children.values())


def _base(layer: Layer) -> Layer:
    return getattr(layer, "base_layer", layer)  # under LoRA


def _factors(layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
    """Return [rank, inputs], [rank, outputs] and each output's scale. The rank may be 0."""
    base = _base(layer)
    like = base.weight.new_empty(0, dtype=torch.promote_types(base.weight.dtype, torch.float32))
    if layer is base:
        down, up, scale = like.view(0, base.in_features), like.view(0, base.out_features), 1.0
    else:
        down, up, scale = factors_of(layer)
    return down, up, like.new_full((base.out_features,), scale)


def _may_move(layer: Layer, dtype: torch.dtype) -> bool:
    """Whether its weight is frozen, is used as it is stored, and lies in memory of its own."""
    weight = layer.weight
    is_plain = type(weight) is nn.Parameter and weight.dtype == dtype
    return is_plain and not (weight.requires_grad or is_alias(weight))


@torch.inference_mode(False)  # training will read what is made here
def _home(weights: list[Tensor], spare_rows: int, owner: int) -> Tensor:
    """Move weights into one matrix with spare rows, unless they lie there already."""
    first = weights[0].data
    sizes, width = [len(weight) for weight in weights], first.shape[1]
    shape = sum(sizes) + spare_rows, width

    def mark(weight: Tensor) -> tuple[object, ...]:
        return owner, shape, weight.data_ptr(), weights[0].data_ptr()

    if all(vars(weight).get(_HOME) == mark(weight) for weight in weights):
        return first.as_strided(shape, (width, 1), 0)
    home = first.new_empty(shape)
    for weight, rows in zip(weights, home[: sum(sizes)].split(sizes), strict=True):
        weight.data = rows.copy_(weight.data)
        vars(weight)[_HOME] = mark(weight)
    return home
