"""Join the adapters of runs that followed each other into one adapter over the first base."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from afterword.errors import UsageError
from afterword.model.blocks import network_of
from afterword.model.border import Network
from afterword.model.io.sources import Opened, open_model
from afterword.model.lora import with_lora
from afterword.model.patches.lora_layers import linear_lora_layers
from afterword.runs.stored_models import StoredModel, resolve

log = logging.getLogger(__name__)


class _Update(NamedTuple):
    """What an adapter adds to one layer's weight: `up @ down`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the adapter's scale in it


def stacked(stored: StoredModel, opened: Opened) -> tuple[StoredModel, Opened]:
    """Fold into an adapter those that were merged into its base, as far as that is exact.

    Returns the earliest of them, whose base the result lies on, and the result.
    """
    earlier, later_updates = _adapter_below(stored), _updates(opened.model)
    if earlier is None or later_updates is None:
        return stored, opened
    try:
        first, below = stacked(earlier, open_model(earlier, as_stored=True))
    except UsageError as error:  # its base is gone or has changed
        log.warning("The adapter of %s cannot be folded in: %s", earlier.files.name, error)
        return stored, opened
    earlier_updates = _updates(below.model)
    if earlier_updates is None:
        return stored, opened
    base = below.model.unload()
    vars(base).pop("peft_config", None)
    base.generation_config = network_of(opened.model).generation_config
    model = _with_updates(base, [earlier_updates, later_updates])
    assert below.base is not None
    model.active_peft_config.revision = below.base.revision
    return first, replace(below, model=model, head=opened.head)


def _adapter_below(stored: StoredModel) -> StoredModel | None:
    """Find the adapter that is merged into this one's base, unless the sum was then rounded."""
    if stored.frozen_precision != "fp32":
        return None
    base = stored.base()
    if base.has_adapter:
        return base if base.is_ours else None
    is_runs_model = base.run and Path(base.files.name) == base.run / "model"
    is_exact = base.files.read_json("config.json").get("dtype") == "float32"
    if base.run and is_runs_model and is_exact and (base.run / "adapter").is_dir():
        return resolve(str(base.run / "adapter"))
    return None


def _updates(model: Network) -> dict[str, _Update] | None:
    """Read each adapted layer's update; None unless they are all plain LoRA on linear layers."""
    config, name = model.active_peft_config, model.active_adapter
    if config.peft_type != "LORA" or config.modules_to_save or config.trainable_token_indices:
        return None
    if config.use_dora or config.lora_bias or config.bias != "none":
        return None
    layers = linear_lora_layers(network_of(model))
    if layers is None:
        return None
    return {
        path: _Update(x.lora_A[name].weight, x.lora_B[name].weight * x.scaling[name])
        for path, x in layers.items()
    }


@torch.no_grad()
def _with_updates(base: Network, adapters: list[dict[str, _Update]]) -> Network:
    """Give a model one adapter that holds these side by side. All its layers have one rank."""
    ranks = [max(len(update.down) for update in adapter.values()) for adapter in adapters]
    targets = sorted({path for adapter in adapters for path in adapter})
    model = with_lora(base, {"r": sum(ranks), "lora_alpha": sum(ranks), "target_modules": targets})
    for place, adapter in enumerate(adapters):
        start = sum(ranks[:place])
        for path, update in adapter.items():
            layer, own = base.get_submodule(path), slice(start, start + len(update.down))
            layer.lora_A[model.active_adapter].weight[own] = update.down
            layer.lora_B[model.active_adapter].weight[:, own] = update.up  # the rest stays 0
    return model
