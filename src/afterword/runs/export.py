"""Export the trained model in the form that plain transformers loads."""

import copy
import logging
import os
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from afterword._support import atomic
from afterword._support.pretrained import no_progress_bars
from afterword.runs.classifier import ScoreHead, add_score_to_adapter, as_classifier

log = logging.getLogger(__name__)

_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")


@no_progress_bars()
def export_model(
    model: Any, tokenizer: Any, folder: Path, keep_adapter: bool, head: ScoreHead | None = None
) -> Any:
    """Write `model/`, and `adapter/` after LoRA. Returns the model, merged unless asked not to."""
    merged = model
    if hasattr(model, "merge_and_unload"):
        model.save_pretrained(atomic.partial(folder / "adapter"))
        tokenizer.save_pretrained(atomic.partial(folder / "adapter"))
        if head:
            add_score_to_adapter(atomic.partial(folder / "adapter"), head)
        _publish(folder / "adapter")
        merged = _merged(copy.deepcopy(model) if keep_adapter else model)
    if head:
        merged = as_classifier(merged, head, tokenizer)
    target = atomic.partial(folder / "model")
    tokenizer.save_pretrained(target)
    if hasattr(merged, "save_pretrained"):
        _make_savable(merged)
        merged.save_pretrained(target)
    else:
        safetensors.torch.save_model(merged, str(target / "model.safetensors"))
    _publish(folder / "model")
    return model if keep_adapter else merged


def _publish(target: Path) -> None:
    """Replace an earlier export, and keep whatever the user has added to it."""
    built = atomic.partial(target)
    if target.is_symlink():
        log.warning(
            "%s was a link to %s, which is left as it is. A new folder takes the link's place.",
            target,
            target.readlink(),
        )
    elif target.is_dir():
        for old in target.iterdir():
            if os.path.lexists(built / old.name) or any(map(old.match, _WEIGHTS)):
                continue
            if old.is_dir() and not old.is_symlink():
                shutil.copytree(old, built / old.name, symlinks=True)
            else:
                shutil.copy2(old, built / old.name, follow_symlinks=False)
    atomic.publish(target)


def _merged(model: Any) -> Any:
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if hasattr(embeddings, "base_layer") or hasattr(head, "base_layer"):
        # Merged into tied weights, an adapter on one of the two would change both.
        layer = getattr(head, "base_layer", head)
        layer.weight = nn.Parameter(layer.weight.detach().clone())
    model = model.merge_and_unload().requires_grad_(True)
    if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
        model.config.tie_word_embeddings = False
    return model


def _make_savable(model: Any) -> None:
    """Reset a generation config that transformers loads but refuses to save.

    Otherwise the trained model would be lost to it.
    """
    config = getattr(model, "generation_config", None)
    try:
        if config is not None:
            config.validate(strict=True)
    except ValueError:
        tokens = ("bos_token_id", "eos_token_id")
        model.generation_config = type(config)(**{name: getattr(config, name) for name in tokens})
