"""Forward hooks that connect a memory to the model's layers for one pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afterword.methods.memory.networks import Memory, TokenLayout
from afterword.model.backends.transfers import upload
from afterword.model.blocks import blocks_of
from afterword.model.border import Layer


def attached_layers(network: nn.Module, banks: int) -> list[nn.Module]:
    """Choose a layer for each bank.

    They are evenly spaced up to the last, in the upper half of the model if that has enough layers.
    """
    blocks = blocks_of(network, "memory")
    places = np.linspace(len(blocks) - 1, min(len(blocks) // 2, len(blocks) - banks), banks)
    return [blocks[round(place)] for place in reversed(places)]


class Reading:
    """A layer hook through which each sequence reads its own memory state.

    The slots' keys and values are computed once.
    """

    def __init__(self, memory: Memory, layers: Sequence[nn.Module], states: Tensor) -> None:
        self.readers: list[Layer] = list(memory.reader)
        self.layers = layers
        banks = zip(self.readers, states.unbind(1), strict=True)
        self.entries = [reader.entries(bank) for reader, bank in banks]

    @contextmanager
    def __call__(self, rows: Sequence[int], lengths: Sequence[int]) -> Iterator[None]:
        device = self.entries[0][0].device
        mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
        layout = TokenLayout(upload(mask.nonzero(), device).unbind(), max(lengths))
        places = upload(rows, device)
        with ExitStack() as stack:
            for layer, reader, entries in zip(self.layers, self.readers, self.entries, strict=True):
                keys, values = (part.index_select(0, places) for part in entries)
                read = partial(_read, reader, layout, keys, values)
                stack.enter_context(layer.register_forward_hook(read))
            yield


def _read(reader: nn.Module, layout: TokenLayout, keys: Tensor, values: Tensor, *call: Any) -> Any:
    output = call[-1]
    hidden = _hidden(output)
    with torch.autocast(hidden.device.type, enabled=False):
        found = reader(hidden.flatten(0, 1).to(keys.dtype), layout, keys, values)
    hidden = hidden + found.view_as(hidden).to(hidden.dtype)
    return hidden if isinstance(output, Tensor) else (hidden, *output[1:])


class Encoding:
    """A layer hook that captures each sequence's embeddings and layer outputs, normalised.

    Each of its `states` is [tokens, 1 + banks, model width].
    """

    def __init__(self, embeddings: nn.Module, layers: Sequence[nn.Module]) -> None:
        self.modules = [embeddings, *layers]
        self.states: Sequence[Tensor] = ()

    @contextmanager
    def __call__(self, rows: Sequence[int], lengths: Sequence[int]) -> Iterator[None]:
        seen: list[Tensor] = []

        def take(*call: Any) -> None:
            hidden = _hidden(call[-1]).flatten(0, 1)
            hidden = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
            seen.append(F.rms_norm(hidden, hidden.shape[-1:], eps=1e-12))

        with ExitStack() as stack:
            for module in self.modules:
                stack.enter_context(module.register_forward_hook(take))
            yield
        self.states = torch.stack(seen, 1).split(list(lengths))


def _hidden(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
