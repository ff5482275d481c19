"""LoRA while sampling: two small matmuls add to the base layer's output. Nothing is merged."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from afterword.model.border import Layer
from afterword.model.layers.linear import Cast, Matmuls, is_linear
from afterword.model.patches.scope import has_hooks


class Adapter(NamedTuple):
    """Adds `inputs @ down.T @ up` to a layer's outputs."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [rank, outputs], with LoRA's scale in it

    def add_to(self, outputs: Tensor, inputs: Tensor) -> None:
        low = inputs.flatten(0, -2) @ self.down.t()
        outputs.view(len(low), -1).addmm_(low, self.up)


def has_plain_adapter(module: Layer) -> bool:
    """Whether it is peft's LoRA on a plain linear layer, with one adapter and no variant."""
    if f"{type(module).__module__}.{type(module).__name__}" != "peft.tuners.lora.layer.Linear":
        return False
    names = [name for name in module.active_adapters if name in module.lora_A]
    is_plain = len(names) == 1 and not (module.merged or module.disable_adapters)
    return (
        is_plain
        and is_linear(module.base_layer)
        and not module.lora_variant
        and module.lora_B[names[0]].bias is None
        and not any(map(has_hooks, list(module.modules())[1:]))
    )


def factors_of(layer: Layer) -> tuple[Tensor, Tensor, float]:
    """Return such a layer's factors, of [rank, inputs] and [rank, outputs], and their scale."""
    (name,) = (name for name in layer.active_adapters if name in layer.lora_A)
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    return down.detach(), up.detach().t(), layer.scaling[name]


class AdaptedLinear:
    """Replaces such a layer's `forward` for as long as its weights do not change."""

    def __init__(self, layer: Layer, backend: Matmuls, cast: Cast) -> None:
        self.layer, self.backend, self.cast = layer, backend, cast
        # Beside a bias as large as Qwen2.5's, any other arithmetic than the trainer's rounds to
        # other bfloat16 values, and log-probs then differ by 0.1.
        self.is_as_trained = cast.dtype == torch.bfloat16 and self.layer.base_layer.bias is not None

    def __call__(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled() or self.is_as_trained:
            return type(self.layer).forward(self.layer, inputs)
        outputs = self.layer.base_layer(inputs)
        self.adapter.add_to(outputs, self.cast(inputs))
        return outputs

    @cached_property
    def adapter(self) -> Adapter:
        down, up, scale = factors_of(self.layer)
        down, up = (part.to(self.cast.dtype).contiguous() for part in (down, up * scale))
        lasting = self.backend.lasting
        return Adapter(lasting((self.layer, "down"), down), lasting((self.layer, "up"), up))
