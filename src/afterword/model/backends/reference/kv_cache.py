"""A KV cache that holds each prompt once for its group, and each sequence's own tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from afterword.model.attention import Attention, AttentionLayer
from afterword.model.backends.reference.attention import MASKED, eager_attention
from afterword.model.packing import PackedBatch


class LayerCache(NamedTuple):
    prompt_keys: Tensor  # [prompts, key heads, longest prompt, d]
    prompt_values: Tensor
    keys: Tensor  # [sequences, key heads, token limit, d]
    values: Tensor


class GroupedKVCache:
    def __init__(
        self,
        prefill: Attention,
        prompts: PackedBatch,
        counts: Sequence[int],
        limit: int,
        device: torch.device,
    ) -> None:
        self._prefill, self._limit = prefill, limit
        self._layers: dict[nn.Module, LayerCache] = {}
        self._masks: dict[int | None, Tensor] = {}
        self._written = -1  # where in a sequence's own cache this step's token goes
        paths = [torch.tensor(path) for path in prompts.paths]
        self._paths = pad_sequence(paths, batch_first=True).to(device)
        self._lengths = torch.tensor([len(path) for path in paths], device=device)
        # Queries meet their prompt on a grid of [prompts, slots]; a finished one leaves a gap.
        self._slots = max(counts)
        places = [(prompt, slot) for prompt, count in enumerate(counts) for slot in range(count)]
        self._prompt_of, self._slot_of = torch.tensor(places, device=device).unbind(1)

    @property
    def is_decoding(self) -> bool:
        return self._written >= 0

    def decode(
        self,
        forward: Callable[[Tensor, Tensor], Tensor],
        survivors: Sequence[int],
        tokens: Sequence[int],
    ) -> Tensor:
        self._written += 1
        assert self._written < self._limit
        self._masks = {None: self._masks[None]} if None in self._masks else {}
        if list(survivors) != list(range(len(self._prompt_of))):
            self._keep(list(survivors))
        positions = self._lengths[self._prompt_of] + self._written
        ids = torch.tensor(tokens, device=positions.device)
        return forward(ids[:, None], positions[:, None])[:, 0]

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not self.is_decoding:
            self._layers[layer.module] = self._allocate(key, value)
            return self._prefill.attend(layer, query, key, value)
        cache, now = self._layers[layer.module], self._written
        count, key_heads = key.shape[:2]
        cache.keys[:count, :, now : now + 1] = key
        cache.values[:count, :, now : now + 1] = value
        # Heads that share a key head become several queries of that head.
        query = query.reshape(count, key_heads, -1, query.shape[-1])
        seen = slice(max(0, now + 1 - (layer.window or now + 1)), now + 1)
        own, own_norm = self._attend(
            layer, query, cache.keys[:count, :, seen], cache.values[:count, :, seen], None
        )
        shared, shared_norm = self._attend_to_prompts(layer, query, cache)
        own_share = (own_norm - shared_norm).sigmoid_().unsqueeze(-1).to(own.dtype)
        return shared.lerp_(own, own_share).reshape(count, 1, -1, own.shape[-1])

    def _keep(self, survivors: list[int]) -> None:
        """Drop the finished sequences, and move the survivors' entries into the gaps."""
        self._prompt_of, self._slot_of = self._prompt_of[survivors], self._slot_of[survivors]
        new = [place for place, old in enumerate(survivors) if place != old]
        old = [survivors[place] for place in new]
        for cache in self._layers.values() if new else ():
            for part in (cache.keys, cache.values):
                part[new, :, : self._written] = part[old, :, : self._written]

    def _attend(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return attention's output and its log-sum-exp."""
        return eager_attention(layer, query, key, value, mask)

    def _attend_to_prompts(
        self, layer: AttentionLayer, query: Tensor, cache: LayerCache
    ) -> tuple[Tensor, Tensor]:
        _, key_heads, repeats, width = query.shape
        places = (self._prompt_of, slice(None), self._slot_of)
        grid = query.new_zeros(len(self._lengths), key_heads, self._slots, repeats, width)
        grid[places] = query
        mask = self._prompt_mask(layer.window, query.dtype)
        output, norm = self._attend(
            layer, grid.flatten(2, 3), cache.prompt_keys, cache.prompt_values, mask
        )
        by_slot = (self._slots, repeats)
        return output.unflatten(2, by_slot)[places], norm.unflatten(2, by_slot)[places]

    def _prompt_mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            lengths = self._lengths[:, None]
            positions = torch.arange(self._paths.shape[1], device=lengths.device)
            visible = positions < lengths
            if window is not None:
                visible &= lengths + self._written - positions < window
            self._masks[window] = torch.where(visible, 0.0, MASKED).to(dtype)[:, None, None]
        return self._masks[window]

    def _allocate(self, key: Tensor, value: Tensor) -> LayerCache:
        shape = (len(self._prompt_of), key.shape[1], self._limit)
        return LayerCache(
            *(part[0][:, self._paths].transpose(0, 1).contiguous() for part in (key, value)),
            *(part.new_empty(*shape, part.shape[-1]) for part in (key, value)),
        )
