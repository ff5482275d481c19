"""Change one model's config for a while, and with that its attention function.

Private interfaces: transformers' `config._attn_implementation`.
"""

import copy
from collections.abc import Callable

from transformers import AttentionInterface, PreTrainedConfig

from afterword.model.border import Network
from afterword.model.patches.scope import Patch

_IMPLEMENTATION = "afterword"  # transformers makes no mask for a name that it does not know


def config_patches(model: Network, **changes: object) -> list[Patch]:
    """Give the model a changed copy of its config. Models built from one config share it."""
    copies: dict[int, object] = {}
    text_config = copy.deepcopy(model.config, copies).get_text_config()
    for name, value in changes.items():
        setattr(text_config, name, value)
    held = ((module, id(vars(module).get("config"))) for module in model.modules())
    return [Patch(module, "config", copies[key]) for module, key in held if key in copies]


def soft_cap_patches(model: Network) -> list[Patch]:
    """Make a model that caps its attention scores attend eagerly, as sdpa leaves the cap out."""
    if not isinstance(getattr(model, "config", None), PreTrainedConfig):
        return []
    config = model.config.get_text_config()
    if not getattr(config, "attn_logit_softcapping", None):
        return []
    is_eager = config._attn_implementation == "eager"
    return [] if is_eager else config_patches(model, _attn_implementation="eager")


def register_attention(function: Callable[..., object]) -> None:
    """Add our attention to transformers' public table, where only `attention_patches` selects it.

    A table for one model would not reach a layer whose `forward` a subclass or a tracer wraps.
    """
    AttentionInterface.register(_IMPLEMENTATION, function)


def attention_patches(model: Network) -> list[Patch]:
    """Make the model's attention layers call that function."""
    return config_patches(model, _attn_implementation=_IMPLEMENTATION)
