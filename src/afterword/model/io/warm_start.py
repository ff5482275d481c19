"""Open the named model that a run starts from, so that it begins as that model was trained."""

from dataclasses import replace
from typing import Any

import torch

from afterword.errors import UsageError
from afterword.model.border import Layer, Network
from afterword.model.io import pretrained
from afterword.model.io.merging import Rounding
from afterword.model.io.sources import Opened, open_model
from afterword.model.io.training_spec import TrainingSpec, resolve_start
from afterword.model.lora import with_lora
from afterword.model.precision.frozen import hold, twin_of
from afterword.runs.stored_models import StoredModel
from afterword.settings.model import FrozenPrecision, narrowest

_MUCH_LOST = 0.1  # of the squared update


def starting_point(
    name: str, training: TrainingSpec, precision: FrozenPrecision, is_exact: bool
) -> Opened:
    """Open the model to train. It has an adapter only if that adapter goes on training.

    An earlier adapter is merged where that loses nothing: if all weights train, or if `is_exact`
    says that weights and matmuls are float32. Elsewhere the new adapter starts as a copy of it.
    """
    stored, begun, lora = resolve_start(name, training), training.checkpoint, training.lora
    stored.warn_if_unfinished()
    # Earlier releases left some models' towers out, and such a run goes on without them.
    checkpoint = begun.checkpoint if begun else None
    text_only = checkpoint is not None and pretrained.is_text_only(checkpoint.weight_names)
    as_stored = precision != "fp32" or training.shard
    if begun:
        continues = bool(begun.record.get("continues"))
    else:
        keeps_base = narrowest(precision, stored.frozen_precision) == precision
        continues = not is_exact and keeps_base and stored.has_adapter and stored.is_ours
    if lora and continues:
        # Its run's model/ would be rounded too, so it cannot stand in for a base that is gone.
        source = stored if precision == "fp32" else replace(stored, merged=None)
        opened = open_model(source, as_stored, text_only)
        model = _continued(opened, lora)
        if model is not None:
            return replace(opened, model=model)
    is_narrow, rounding = bool(lora) and precision != "fp32", Rounding()
    opened = open_model(stored if is_narrow else stored.flat(), as_stored, text_only)
    had_adapter = opened.has_adapter
    model = opened.merged(torch.bfloat16 if is_narrow else torch.float32, rounding)
    loses_much = precision == "nf4" or rounding.share > _MUCH_LOST
    if is_narrow and had_adapter and not begun and loses_much:
        raise _would_round(stored, precision)
    if opened.precision != "fp32":
        hold(model, "bf16" if is_narrow else "fp32", torch.device("cpu"))
    return replace(opened, model=model)


def _continued(opened: Opened, lora: dict[str, Any]) -> Network:
    """Give the base a new adapter that computes what the opened one does; None if it cannot."""
    if not opened.has_adapter or opened.base is None:
        return None
    config = opened.model.active_peft_config
    if config.peft_type != "LORA" or config.modules_to_save or config.use_dora:
        return None
    base = twin_of(opened.model, trains=False).unload()
    vars(base).pop("peft_config", None)
    base.name_or_path = opened.base.name
    model = with_lora(base, lora)
    layers = dict(model.named_modules())
    for name, old in opened.model.named_modules():
        if "lora_A" in old._modules and not _copied(old, layers.get(name)):
            return None
    return model


@torch.no_grad()
def _copied(old: Layer, new: Layer) -> bool:
    """Put one layer's adapter into the first ranks of a new one, if there is room."""
    if type(new) is not type(old) or not old.lora_A:
        return False
    ((name, rank),), ((new_name, new_rank),) = old.r.items(), new.r.items()
    down, up = old.lora_A[name].weight, old.lora_B[name].weight
    is_stacked = len(down) != rank  # as for experts, whose ranks are interleaved
    if new_rank < rank or (is_stacked and new_rank != rank):
        return False
    new.lora_A[new_name].weight[: len(down)] = down
    new.lora_B[new_name].weight[:, : len(down)] = up * (old.scaling[name] / new.scaling[new_name])
    return True


def _would_round(stored: StoredModel, precision: FrozenPrecision) -> UsageError:
    own = (
        "To go on training that adapter, give its --frozen-precision, and a --lora-rank and "
        "--lora-targets that cover its own. Or give"
    )
    return UsageError(
        f"Merging the adapter of {stored.name} into a base held in {precision} would round away "
        f"much of what it has learnt. {own if stored.is_ours else 'Give'} --frozen-precision fp32."
    )
