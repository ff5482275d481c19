"""Run a mixture of experts in the matmuls' precision, with each expert's adapter kept apart.

transformers computes experts in their weights' type, and peft adds its update to all the experts'
weights at every call.
"""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from afterword.model.border import Layer
from afterword.model.patches.experts import first_projection, grouped_mm, is_standard, unwrapped
from afterword.model.patches.scope import Patch
from afterword.model.precision import storage

_ALIGNMENT = 8  # a grouped matmul needs rows of a multiple of 16 bytes


def expert_patches(
    model: nn.Module, dtype: torch.dtype, sampling: bool, keep: bool
) -> Iterator[Patch]:
    """Yield a patch for each layer's experts and router, where their own forward would not do."""
    for parent in model.modules():
        experts = parent._modules.get("experts")
        if experts is None:
            continue
        layer, adapters = unwrapped(experts)
        is_known = adapters is not None and is_standard(layer)
        if is_known and (adapters or layer.down_proj.dtype != dtype):
            yield Patch(experts, "forward", _Experts(layer, adapters or {}, dtype, sampling, keep))
        for router in filter(None, map(parent._modules.get, ("gate", "router"))):
            layer, adapters = unwrapped(router)
            is_plain = adapters is not None and not layer._modules
            if is_plain and (adapters or dtype == torch.bfloat16):
                yield Patch(
                    router, "forward", _Router(router, layer, adapters or {}, sampling and keep)
                )


class _Router:
    """Scores the experts in float32: in bfloat16 they tie, and the sampler would pick others."""

    def __init__(self, router: Layer, layer: Layer, adapters: dict[str, Layer], keep: bool) -> None:
        self.router, self.layer, self.adapters, self.keep = router, layer, adapters, keep

    def __call__(self, hidden: Tensor, *rest: Any, **options: Any) -> Any:
        hidden = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        with torch.autocast(hidden.device.type, enabled=False):
            if not self.keep or torch.is_grad_enabled():
                return type(self.router).forward(self.router, hidden, *rest, **options)
            with storage.swapped(self.layer, self._merged):
                return type(self.layer).forward(self.layer, hidden, *rest, **options)

    @cached_property
    def _merged(self) -> dict[str, Tensor]:
        return {
            name: getattr(self.layer, name) + wrapper.get_delta_weight(wrapper.active_adapters[0])
            for name, wrapper in self.adapters.items()
        }


class _Experts:
    """Replaces the experts' `forward` for as long as their weights do not change."""

    def __init__(
        self,
        layer: Layer,
        adapters: dict[str, Layer],
        dtype: torch.dtype,
        sampling: bool,
        keep: bool,
    ) -> None:
        self.layer, self.dtype, self.keep = layer, dtype, keep
        first, self.activation = first_projection(layer)
        self.up, self.down = (
            _Projection(layer, name, adapters.get(name), dtype, sampling and keep)
            for name in (first, "down_proj")
        )

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        arguments = hidden_states, top_k_index, top_k_weights
        is_cast = not storage.is_compact(self.layer) and self.layer.down_proj.dtype != self.dtype
        if is_cast and not self.keep and torch.is_grad_enabled():
            # Kept for the backward pass, a copy of sharded weights would be whole on every device.
            return checkpoint(self._run, *arguments, use_reentrant=False)
        return self._run(*arguments)

    def _run(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Give [tokens, width] to the experts of [tokens, k], and add up their weighted outputs."""
        experts, order = chosen.flatten().sort(stable=True)
        everyone = torch.arange(len(self.layer.down_proj), device=experts.device)
        ends = torch.searchsorted(experts, everyone, right=True, out_int32=True)
        with torch.autocast(hidden.device.type, enabled=False):
            # Repeated first, so that no index occurs twice and the gradient has a fixed order.
            inputs = hidden.to(self.dtype)[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)
            inner = self.activation(self.up(inputs[order], experts, ends))
            outputs = self.down(inner.to(self.dtype), experts, ends)[order.argsort()]
            total = (outputs.unflatten(0, chosen.shape) * weights[..., None]).sum(1)
        return total.to(hidden.dtype)


class _Projection:
    """One matrix of each expert, for tokens that are sorted by expert."""

    def __init__(
        self, layer: Layer, name: str, adapter: Layer, dtype: torch.dtype, keep: bool
    ) -> None:
        self.layer, self.name, self.adapter = layer, name, adapter
        self.dtype, self.keep = dtype, keep

    def __call__(self, inputs: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
        is_kept = self.keep and not torch.is_grad_enabled()
        weight, factors = self._kept if is_kept else self._working_copy()
        outputs = (
            self._one_by_one(inputs, ends) if weight is None else grouped_mm(inputs, weight, ends)
        )
        if factors:
            outputs = outputs + grouped_mm(grouped_mm(inputs, factors[0], ends), factors[1], ends)
        if self.layer.has_bias:
            biases = getattr(self.layer, f"{self.name}_bias")
            outputs = outputs + F.embedding(experts, biases).to(self.dtype)
        return outputs

    @cached_property
    def _kept(self) -> tuple[Tensor | None, tuple[Tensor, ...]]:
        return self._working_copy()

    def _working_copy(self) -> tuple[Tensor | None, tuple[Tensor, ...]]:
        """Return [experts, inputs, outputs], unless that needs widening, and LoRA's two factors."""
        weight = getattr(self.layer, self.name)
        if storage.is_compact(self.layer) and weight.dtype != self.dtype:
            return None, self._factors()
        weight = weight.to(self.dtype)
        return weight if self.layer.is_transposed else weight.mT, self._factors()

    def _factors(self) -> tuple[Tensor, ...]:
        if self.adapter is None:
            return ()
        (name,), experts = self.adapter.active_adapters, self.adapter.num_experts
        down = self.adapter.lora_A[name].weight.unflatten(0, (experts, -1)).mT
        up = self.adapter.lora_B[name].weight.unflatten(1, (-1, experts)).permute(2, 1, 0)
        padding = -down.shape[2] % _ALIGNMENT
        up = up * self.adapter.scaling[name]
        factors = F.pad(down, (0, padding)), F.pad(up, (0, 0, 0, padding))
        return tuple(factor.to(self.dtype).contiguous() for factor in factors)

    def _one_by_one(self, inputs: Tensor, ends: Tensor) -> Tensor:
        """Widen only the experts that have tokens, and one at a time."""
        parts = inputs.tensor_split(ends.tolist()[:-1])
        return torch.cat(
            [
                storage.FrozenMatmul.apply(part, partial(self._widened, expert))
                for expert, part in enumerate(parts)
                if len(part)
            ]
        )

    def _widened(self, expert: int) -> Tensor:
        weight = storage.widened(self.layer, self.name, self.dtype, expert)
        return weight.t() if self.layer.is_transposed else weight
