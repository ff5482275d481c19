"""The KV cache on a CPU, read by the C++ kernel where that can."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from afterword.model.attention import AttentionLayer
from afterword.model.backends.cpu import attention
from afterword.model.backends.cpu.library import Call
from afterword.model.backends.reference.kv_cache import GroupedKVCache


class CpuKVCache(GroupedKVCache):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.plans: dict[Any, Any] = {}  # fused blocks' kernel calls, until a sequence finishes
        self._step = torch.tensor(-1)  # prepared calls read the step from this address
        self._scratch: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def decode(
        self,
        forward: Callable[[Tensor, Tensor], Tensor],
        survivors: Sequence[int],
        tokens: Sequence[int],
    ) -> Tensor:
        self._step.fill_(self._written + 1)
        return super().decode(forward, survivors, tokens)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not (self.is_decoding and self.has_kernel(layer)):
            return super().attend(layer, query, key, value)
        query, key, value = (part[:, :, 0].contiguous() for part in (query, key, value))
        self.attention_call(layer, query, key, value, output := torch.empty_like(query))()
        return output[:, None]

    def has_kernel(self, layer: AttentionLayer) -> bool:
        cache, reach = self._layers[layer.module], self._paths.shape[1] + self._written + 1
        return attention.has_kernel(layer, cache.keys, cache.values, reach)

    def attention_call(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, output: Tensor
    ) -> Call:
        """Prepare attention over [sequences, heads, d], which also caches the key and the value.

        The call can be reused at each decoding step until a sequence finishes.
        """
        count, heads, width = query.shape
        assert count == len(self._prompt_of)
        places = self._prompt_of.contiguous(), self._lengths, self._step
        sizes = self._paths.shape[1], self._limit, count, heads, key.shape[1], width
        tensors = query, key, value, output, *self._layers[layer.module], *places
        return Call("decode", *tensors, *sizes, layer.scale)

    def scratch(self, name: str, *shape: int) -> Tensor:
        """Return [sequences, *shape]. All blocks share it, so it stays in the processor's cache."""
        count = len(self._prompt_of)
        if (name, shape) not in self._scratch:
            self._scratch[name, shape] = torch.empty(count, *shape, dtype=torch.float32)
        return self._scratch[name, shape][:count]

    def _keep(self, survivors: list[int]) -> None:
        self.plans.clear()
        super()._keep(survivors)

    def _attend(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if layer.cap is not None or key.shape != value.shape:
            return super()._attend(layer, query, key, value, mask)
        return torch._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, attn_mask=mask, scale=layer.scale
        )
