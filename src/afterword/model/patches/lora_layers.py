"""Find a model's LoRA layers.

It relies on the classes `LoraLayer` and `Linear` in `peft.tuners`.
"""

from afterword.model.border import Layer, Network


def linear_lora_layers(network: Network) -> dict[str, Layer] | None:
    """Return the adapted layers by name; None unless all are plain LoRA on linear layers."""
    from peft.tuners import lora

    layers = {name: x for name, x in network.named_modules() if isinstance(x, lora.LoraLayer)}
    return layers if all(type(layer) is lora.Linear for layer in layers.values()) else None
