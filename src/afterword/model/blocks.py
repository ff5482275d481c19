"""Find a model's parts, whatever its family calls them."""

from torch import nn

from afterword.errors import UsageError
from afterword.model.border import Layer, Network


def blocks_of(network: nn.Module, purpose: str) -> list[Layer]:
    """Return the transformer blocks: the list of modules that holds the most weights."""
    lists = [
        module for module in _text_part(network).modules() if isinstance(module, nn.ModuleList)
    ]
    if not lists:
        raise UsageError(f"{purpose} needs a model that keeps its layers in an nn.ModuleList.")
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters())))


def towers_of(network: nn.Module) -> dict[str, nn.Module]:
    """Return, by name, the parts that read images or sound. Text gives them no gradient."""
    text = _text_part(network)
    if text is network:
        return {}
    used = {*text.modules(), *(part for end in ends_of(network) for part in end.modules())}
    towers: dict[str, nn.Module] = {}
    for name, module in network.named_modules():
        is_new = not any(name.startswith(f"{tower}.") for tower in towers)
        if is_new and used.isdisjoint(module.modules()) and list(module.parameters()):
            towers[name] = module
    return towers


def ends_of(network: Network) -> list[Layer]:
    """Return the input embeddings and the output head, where the model names them."""
    getters = ("get_input_embeddings", "get_output_embeddings")
    found = (getattr(network, name, lambda: None)() for name in getters)
    return [module for module in found if module is not None]


def head_of(network: Network) -> Layer | None:
    """Return the output head, if the model names it."""
    return network.get_output_embeddings() if hasattr(network, "get_output_embeddings") else None


def is_peft(model: Network) -> bool:
    return model is not network_of(model)


def network_of(model: Network) -> Network:
    """Return the model without peft's wrapper. The adapters are inside it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _text_part(network: nn.Module) -> nn.Module:
    text = getattr(getattr(network, "config", None), "text_config", None)
    if text is None:
        return network
    return next((x for x in network.modules() if getattr(x, "config", None) is text), network)
