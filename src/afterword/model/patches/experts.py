"""Read a mixture of experts as transformers and peft lay it out.

Private interfaces: transformers' `integrations.moe._grouped_mm`, and its experts' `_apply_gate` and
`_is_expert_parallel`; peft's `ParamWrapper`, with its `_did_swap_in_out_features`.
"""

from collections.abc import Callable

from torch import Tensor

from afterword.model.border import Layer


def unwrapped(module: Layer) -> tuple[Layer, dict[str, Layer] | None]:
    """Return the layer within peft's wrappers, and those by parameter; None if one is not plain."""
    wrappers = {}
    while "parameter_name" in vars(module):
        is_on = not (module.merged or module.disable_adapters)
        is_known = "_did_swap_in_out_features" in vars(module)  # before it, factors were swapped
        if not (is_on and is_known and module.active_adapters == list(module.lora_A)[:1]):
            return module, None
        wrappers[module.parameter_name], module = module, module.base_layer
    return module, wrappers


def is_standard(layer: Layer) -> bool:
    """Whether it has transformers' common interface for experts, and nothing beyond it."""
    extras = ("has_post_expert_norm", "_is_expert_parallel")
    return hasattr(layer, "is_transposed") and not any(getattr(layer, x, False) for x in extras)


def first_projection(layer: Layer) -> tuple[str, Callable[[Tensor], Tensor]]:
    """Return the name of the experts' first matrix, and the activation that follows it."""
    if getattr(layer, "has_gate", True):
        return "gate_up_proj", layer._apply_gate
    return "up_proj", layer.act_fn


def grouped_mm(inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's tokens, which stop at its entry of `ends`, by its matrix."""
    from transformers.integrations.moe import _grouped_mm  # it knows each device's limits

    return _grouped_mm(inputs, weights, ends)
