"""Watch the weights of a model while transformers builds or loads it.

Private interfaces: transformers' `initialization.no_init_weights`, and `_is_hf_initialized` on a
weight that it has loaded; peft's `utils.integrations.dequantize_bnb_weight`.
"""

import threading
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.initialization import no_init_weights

from afterword.model.border import AutoClass, Config, Network

WeightHook = Callable[[nn.Module, str, nn.Parameter], nn.Parameter | None]  # may replace it


def watching_weights(hook: WeightHook) -> RemovableHandle:
    """Call `hook` on each weight that this thread gives a module, within a `with` block.

    There is no model yet to put it on, so it is torch's hook for all modules.
    """
    loader = threading.get_ident()

    def in_this_thread(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        return hook(module, name, weight) if threading.get_ident() == loader else None

    register = nn.modules.module.register_module_parameter_registration_hook
    return register(in_this_thread)  # type: ignore[arg-type]  # its annotation lacks the result


def is_loaded(weight: Tensor) -> bool:
    """Whether a weight has its file's values, which transformers will not change again."""
    return getattr(weight, "_is_hf_initialized", False)


def uninitialised(auto_class: AutoClass, config: Config) -> Network:
    """Build a float32 model without drawing its weights."""
    with no_init_weights():
        return auto_class.from_config(config, dtype=torch.float32)


def dequantised_bnb(layer: nn.Module, weight: Tensor) -> Tensor:
    from peft.utils.integrations import dequantize_bnb_weight

    return dequantize_bnb_weight(weight, getattr(layer, "state", None))
