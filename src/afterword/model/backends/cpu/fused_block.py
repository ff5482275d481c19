"""Decode a Llama-like block on a CPU as a list of kernel calls that is prepared once.

With so few tokens, the block's own Python would take about as long as its arithmetic.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from afterword.model.backends.cpu import matmul
from afterword.model.backends.cpu.kv_cache import CpuKVCache
from afterword.model.backends.cpu.layers import norm_call, rotate_call, swiglu_call
from afterword.model.backends.cpu.library import KernelCall
from afterword.model.border import Layer
from afterword.model.layers.adapters import has_plain_adapter
from afterword.model.layers.attention import AttentionLayer
from afterword.model.layers.linear import is_linear
from afterword.model.patches.llama import is_rms_norm, is_swiglu
from afterword.model.patches.scope import has_hooks

Step = Callable[[], None]

_BLOCKS = {
    f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}DecoderLayer"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3")
}


def is_fusable(block: Layer) -> bool:
    """Whether it is a block that we know, and nobody has replaced or hooked a part of it."""
    if f"{type(block).__module__}.{type(block).__name__}" not in _BLOCKS:
        return False
    attention = block.self_attn
    parts = [*block.children(), *attention.children(), *block.mlp.children()]
    exempt = attention, getattr(block.mlp, "act_fn", None)  # the MLP's own check covers the second
    checks = is_linear, has_plain_adapter, is_rms_norm, is_swiglu
    weights = [x.weight for x in parts if is_rms_norm(x)]
    return (
        type(attention).__module__ == type(block).__module__
        and all(part in exempt or any(check(part) for check in checks) for part in parts)
        and all(weight.dtype == torch.float32 and weight.is_contiguous() for weight in weights)
        and not any(has_hooks(x) or "forward" in vars(x) for x in list(block.modules())[1:])
    )


class FusedBlock:
    """Replaces the block's `forward`, and leaves all but decoding to it."""

    def __init__(self, block: Layer) -> None:
        self.block, self.own_forward = block, block.forward

    def __call__(self, hidden: Tensor, *rest: Any, **options: Any) -> Tensor:
        cache, module = options.get("afterword_attention"), self.block.self_attn
        if isinstance(cache, CpuKVCache) and options.get("attention_mask") is None:
            window = options["afterword_windows"][module.layer_idx]
            layer = AttentionLayer(module, float(module.scaling), None, window)
            if plan := self._plan(layer, cache):
                cache.load_angles(*options["position_embeddings"])
                output = plan.run(hidden)
                return output if cache.is_static else output.clone()  # a hook may keep it
        return self.own_forward(hidden, *rest, **options)

    def _plan(self, layer: AttentionLayer, cache: CpuKVCache) -> "_Plan | None":
        """Find or make the calls for this step. The batch's size changes as samples part or end."""
        any_size = self, None
        if cache.count <= matmul.KERNEL_TOKENS and any_size in cache.plans:
            return cache.plans[any_size].resized(cache)
        key = self, cache.count
        if key in cache.plans or not cache.has_kernel(layer):
            return cache.plans.get(key)
        plan = _Plan(self.block, layer, cache)
        cache.plans[any_size if plan.joined else key] = plan
        return plan


class _Plan:
    """One block's calls, which work in the cache's scratch tensors."""

    def __init__(self, block: Layer, layer: AttentionLayer, cache: CpuKVCache) -> None:
        attention, space = block.self_attn, cache.scratch
        self.hidden = space("hidden", 1, attention.q_proj.in_features)
        self.cos, self.sin = (space(name, 1, attention.head_dim) for name in ("cos", "sin"))
        self.steps = [*self._attention(block, layer, cache), *self._mlp(block, cache)]
        calls = [step for step in self.steps if isinstance(step, KernelCall)]
        self.joined = KernelCall.in_turn(calls) if len(calls) == len(self.steps) else None
        if self.joined:
            self.steps = [self.joined]

    def resized(self, cache: CpuKVCache) -> "_Plan":
        """Take on the size of the cache's step, which only a plan of kernels alone can do."""
        assert self.joined
        if len(self.hidden) != cache.count:
            self.joined.resize(len(self.hidden), cache.count)
            self.hidden = cache.scratch("hidden", *self.hidden.shape[1:])
        return self

    def run(self, hidden: Tensor) -> Tensor:
        """Run the block in place on the scratch tensor, where the last block left its output."""
        if hidden.data_ptr() != self.hidden.data_ptr():
            self.hidden.copy_(hidden)
        for step in self.steps:
            step()
        return self.hidden

    def _attention(self, block: Layer, layer: AttentionLayer, cache: CpuKVCache) -> Iterator[Step]:
        attention, normed = block.self_attn, cache.scratch("normed", self.hidden.shape[-1])
        yield _norm(block.input_layernorm, self.hidden, normed)
        vectors, width = [], attention.head_dim
        for name in "qkv":
            projection = getattr(attention, f"{name}_proj")
            part = cache.scratch(name, projection.out_features // width, width)
            vectors.append(part)
            yield _linear(projection, normed, part)
            if norm := getattr(attention, f"{name}_norm", None):
                yield _norm(norm, part, part)
            if name != "v":
                yield rotate_call(part, self.cos, self.sin, part)
        query, key, value = vectors
        found = cache.scratch("found", *query.shape[1:])
        yield cache.attention_call(layer, query, key, value, found)
        yield _linear(attention.o_proj, found.flatten(1), self.hidden, add=True)

    def _mlp(self, block: Layer, cache: CpuKVCache) -> Iterator[Step]:
        mlp, normed = block.mlp, cache.scratch("normed", self.hidden.shape[-1])
        yield _norm(block.post_attention_layernorm, self.hidden, normed)
        gate, up = (cache.scratch(name, mlp.up_proj.out_features) for name in ("gate", "up"))
        yield _linear(mlp.gate_proj, normed, gate)
        yield _linear(mlp.up_proj, normed, up)
        yield swiglu_call(gate, up, gate)
        yield _linear(mlp.down_proj, gate, self.hidden, add=True)


def _norm(module: Layer, inputs: Tensor, outputs: Tensor) -> KernelCall:
    return norm_call(inputs, module.weight, module.variance_epsilon, outputs)


def _linear(module: Layer, inputs: Tensor, outputs: Tensor, add: bool = False) -> Step:
    """Prepare a patched linear layer's matmul, with its adapter's if it has one."""
    adapter = getattr(module.forward, "adapter", None)
    weight, bias = (module.base_layer if adapter else module).forward.for_sampling
    return weight.prepared(inputs, bias, outputs.flatten(1), add, adapter)
