"""While decoding on a CPU, a Llama-like block as a list of kernel calls that is made once.

With so few rows, the block's own Python would take about as long as its arithmetic.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from afterword.policy.attention import Layer
from afterword.policy.cache import SamplingLayout
from afterword.policy.kernels import decoding, layers
from afterword.policy.kernels.library import Call

_BLOCKS = {
    f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}DecoderLayer"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3")
}


def is_fusable(block: Any) -> bool:
    """It is one that we know, and nobody has replaced or hooked a part of it."""
    if f"{type(block).__module__}.{type(block).__name__}" not in _BLOCKS:
        return False
    attention, mlp, parts = block.self_attn, block.mlp, list(block.modules())[1:]
    exempt = attention, getattr(mlp, "act_fn", None)  # the MLP's own check covers the second
    others = [x for x in parts if x not in exempt and type(x) is not nn.Linear]
    return (
        type(attention).__module__ == type(block).__module__
        and all(layers.fused_forward(part) for part in others)
        and all(decoding.multiplies(part.weight) for part in parts if type(part) is nn.Linear)
        and all(x.dtype == torch.float32 and x.is_contiguous() for x in block.parameters())
        and not any(x._forward_hooks or x._forward_pre_hooks or "forward" in vars(x) for x in parts)
    )


class FusedBlock:
    """Stands in for the block's `forward`, and leaves all but decoding to it."""

    def __init__(self, block: Any) -> None:
        self.block, self.own_forward = block, block.forward

    def __call__(self, hidden: Tensor, *rest: Any, **options: Any) -> Tensor:
        layout = options.get("afterword_layout")
        fits = len(hidden) <= decoding.MOST_ROWS and options.get("attention_mask") is None
        if fits and isinstance(layout, SamplingLayout) and layout.is_decoding:
            if self not in layout.plans:
                layout.plans[self] = _Plan(self.block, layout, options["afterword_windows"])
            if layout.has_kernel((plan := layout.plans[self]).layer):
                return plan.run(hidden, *options["position_embeddings"])
        return self.own_forward(hidden, *rest, **options)


class _Plan:
    def __init__(self, block: Any, layout: SamplingLayout, windows: list[int | None]) -> None:
        attention, space = block.self_attn, layout.scratch
        self.layer = Layer(attention, float(attention.scaling), None, windows[attention.layer_idx])
        self.hidden = space("hidden", 1, attention.q_proj.in_features)
        self.cos, self.sin = (space(name, 1, attention.head_dim) for name in ("cos", "sin"))
        self.calls = [*self._attention(block, layout), *self._mlp(block, layout)]

    def run(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        self.hidden.copy_(hidden)
        self.cos.copy_(cos)
        self.sin.copy_(sin)
        for call in self.calls:
            call()
        return self.hidden.clone()

    def _attention(self, block: Any, layout: SamplingLayout) -> Iterator[Call]:
        attention, normed = block.self_attn, layout.scratch("normed", self.hidden.shape[-1])
        yield _norm(block.input_layernorm, self.hidden, normed)
        vectors, width = [], attention.head_dim
        for name in "qkv":
            layer = getattr(attention, f"{name}_proj")
            vectors.append(part := layout.scratch(name, layer.out_features // width, width))
            yield decoding.product(normed, layer.weight, layer.bias, part)
            if norm := getattr(attention, f"{name}_norm", None):
                yield _norm(norm, part, part)
            if name != "v":
                yield Call("rotate_float32", part, self.cos, self.sin, part, *part.shape)
        query, key, value = vectors
        found, layer = layout.scratch("found", *query.shape[1:]), attention.o_proj
        yield layout.kernel_call(self.layer, query, key, value, found)
        yield decoding.product(found.flatten(1), layer.weight, layer.bias, self.hidden, add=True)

    def _mlp(self, block: Any, layout: SamplingLayout) -> Iterator[Call]:
        mlp, normed = block.mlp, layout.scratch("normed", self.hidden.shape[-1])
        yield _norm(block.post_attention_layernorm, self.hidden, normed)
        gate, up = (layout.scratch(name, mlp.up_proj.out_features) for name in ("gate", "up"))
        yield decoding.product(normed, mlp.gate_proj.weight, mlp.gate_proj.bias, gate)
        yield decoding.product(normed, mlp.up_proj.weight, mlp.up_proj.bias, up)
        yield Call("gated_float32", gate, up, gate, gate.numel())
        yield decoding.product(
            gate, mlp.down_proj.weight, mlp.down_proj.bias, self.hidden, add=True
        )


def _norm(module: Any, inputs: Tensor, outputs: Tensor) -> Call:
    width = len(module.weight)
    sizes = inputs.numel() // width, width, float(module.variance_epsilon)
    return Call("norm", inputs, module.weight, outputs, *sizes)
