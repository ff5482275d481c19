"""Keys and values while sampling: one copy of each prompt's, and a cache for each row's own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from afterword.policy.attention import HIDDEN, Layer, StreamLayout, attend_by_hand
from afterword.policy.kernels import decoding
from afterword.policy.kernels.library import Call
from afterword.policy.stream import Stream


class _Entries(NamedTuple):
    prompt_keys: Tensor  # [prompts, key heads, longest prompt, d]
    prompt_values: Tensor
    keys: Tensor  # [rows, key heads, token limit, d]
    values: Tensor


class SamplingLayout:
    """The first forward pass reads the prompts' stream; each later one, one token of each row."""

    def __init__(
        self, stream: Stream, counts: Sequence[int], limit: int, device: torch.device
    ) -> None:
        self._prefill: StreamLayout | None = StreamLayout(stream, device)
        self._entries: dict[nn.Module, _Entries] = {}
        self._masks: dict[int | None, Tensor] = {}
        self._limit, self._written = limit, -1
        self._now = torch.tensor(self._written)  # where kernel calls read it
        self.plans: dict[Any, Any] = {}  # lists of kernel calls, which hold until a row leaves
        self._scratch: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        paths = [torch.tensor(path) for path in stream.paths]
        self._paths = pad_sequence(paths, batch_first=True).to(device)
        self._lengths = torch.tensor([len(path) for path in paths], device=device)
        # Queries meet their prompt on a grid of [prompts, seats]; a finished row leaves a gap.
        self._seats = max(counts)
        places = [(prompt, seat) for prompt, count in enumerate(counts) for seat in range(count)]
        self.prompt_of_row, self._seat_of_row = torch.tensor(places, device=device).unbind(1)

    @property
    def is_decoding(self) -> bool:
        return self._prefill is None

    def advance(self, survivors: Sequence[int]) -> Tensor:
        """Make row `survivors[i]` row i, and return the position of each row's next token."""
        self._prefill = None
        self._written += 1
        assert self._written < self._limit
        self._now.fill_(self._written)
        self._masks = {None: self._masks[None]} if None in self._masks else {}
        if list(survivors) != list(range(len(self.prompt_of_row))):
            self.plans.clear()
            self.prompt_of_row = self.prompt_of_row[list(survivors)]
            self._seat_of_row = self._seat_of_row[list(survivors)]
            new = [place for place, row in enumerate(survivors) if place != row]
            old = [survivors[place] for place in new]
            for entries in self._entries.values() if new else ():
                for cache in (entries.keys, entries.values):
                    cache[new, :, : self._written] = cache[old, :, : self._written]
        return self._lengths[self.prompt_of_row] + self._written

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._prefill is not None:
            self._entries[layer.module] = self._allocate(key, value)
            return self._prefill.attend(layer, query, key, value)
        if self.has_kernel(layer):
            query, key, value = (part[:, :, 0].contiguous() for part in (query, key, value))
            self.kernel_call(layer, query, key, value, output := torch.empty_like(query))()
            return output[:, None]
        entries, now = self._entries[layer.module], self._written
        rows, key_heads = key.shape[:2]
        entries.keys[:rows, :, now : now + 1] = key
        entries.values[:rows, :, now : now + 1] = value
        # Heads that share a key head become several queries of that head.
        query = query.reshape(rows, key_heads, -1, query.shape[-1])
        seen = slice(max(0, now + 1 - (layer.window or now + 1)), now + 1)
        own, own_norm = _attend(
            layer, query, entries.keys[:rows, :, seen], entries.values[:rows, :, seen], None
        )
        shared, shared_norm = self._attend_to_prompts(layer, query, entries)
        own_share = (own_norm - shared_norm).sigmoid_().unsqueeze(-1).to(own.dtype)
        return shared.lerp_(own, own_share).reshape(rows, 1, -1, own.shape[-1])

    def has_kernel(self, layer: Layer) -> bool:
        entries = self._entries[layer.module]
        reach = self._paths.shape[1] + self._written + 1
        return layer.has_kernel(entries.keys, entries.values, reach)

    def kernel_call(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor
    ) -> Call:
        """It serves at every token, until a row leaves."""
        where = self._entries[layer.module], self.prompt_of_row, self._lengths, self._now
        return decoding.attention(query, key, value, output, *where, layer.scale)

    def scratch(self, name: str, *shape: int) -> Tensor:
        """[rows, *shape]. All blocks work in the same tensors, which so stay in the cache."""
        rows = len(self.prompt_of_row)
        if (name, shape) not in self._scratch:
            self._scratch[name, shape] = torch.empty(rows, *shape, dtype=torch.float32)
        return self._scratch[name, shape][:rows]

    def _attend_to_prompts(
        self, layer: Layer, query: Tensor, entries: _Entries
    ) -> tuple[Tensor, Tensor]:
        _, key_heads, repeats, width = query.shape
        places = (self.prompt_of_row, slice(None), self._seat_of_row)
        grid = query.new_zeros(len(self._lengths), key_heads, self._seats, repeats, width)
        grid[places] = query
        mask = self._prompt_mask(layer.window, query.dtype)
        output, norm = _attend(
            layer, grid.flatten(2, 3), entries.prompt_keys, entries.prompt_values, mask
        )
        by_seat = (self._seats, repeats)
        return output.unflatten(2, by_seat)[places], norm.unflatten(2, by_seat)[places]

    def _prompt_mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            lengths = self._lengths[:, None]
            positions = torch.arange(self._paths.shape[1], device=lengths.device)
            visible = positions < lengths
            if window is not None:
                visible &= lengths + self._written - positions < window
            self._masks[window] = torch.where(visible, 0.0, HIDDEN).to(dtype)[:, None, None]
        return self._masks[window]

    def _allocate(self, key: Tensor, value: Tensor) -> _Entries:
        shape = (len(self.prompt_of_row), key.shape[1], self._limit)
        return _Entries(
            *(part[0][:, self._paths].transpose(0, 1).contiguous() for part in (key, value)),
            *(part.new_empty(*shape, part.shape[-1]) for part in (key, value)),
        )


def _attend(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    if query.is_cpu and layer.cap is None and key.shape == value.shape:
        return torch._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, attn_mask=mask, scale=layer.scale
        )
    return attend_by_hand(layer, query, key, value, mask)
