"""Write any named model, a checkpoint too, as an ordinary model or adapter."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from afterword.errors import UsageError
from afterword.model.holding import hold
from afterword.model.loading import load_tokenizer, origin_of
from afterword.model.merging import sampled
from afterword.model.saving import classifier_of, save_adapter, save_model
from afterword.model.sources import Opened, open_model
from afterword.runs.stored_models import model_folder, run_config, run_of, warn_if_stale
from afterword.settings.model import ModelSettings, SavePrecision


def save_as_model(
    name: str, target: Path, *, as_adapter: bool = False, precision: SavePrecision | None = None
) -> None:
    """Write the named model into `target`, merged or as its adapter, with its tokenizer."""
    warn_if_stale(name)
    run, folder = (run_of(name) or [None])[0], Path(model_folder(name))
    settings = run_config(run) if run else {}
    was_compact = settings.get("frozen_precision", "fp32") != "fp32"
    # A model/ that was merged into bfloat16 has lost what its adapter still holds.
    wants_adapter = as_adapter or (precision == "fp32" and was_compact)
    if wants_adapter and run and folder.name == "model" and (run / "adapter").is_dir():
        name = str(run / "adapter")
    opened, tokenizer = open_model(name, True), load_tokenizer(ModelSettings(model=name))
    origin = origin_of(opened.model, opened.files)
    if as_adapter:
        if not opened.has_adapter:
            raise UsageError(f"{name} has no adapter: it was not trained with --lora-rank.")
        save_adapter(opened.model, tokenizer, target, origin, opened.head)
        return
    if precision == "bf16" and not opened.has_adapter and "model" in settings:
        origin = replace(origin, start=_start(settings["model"]))
    if opened.precision != "fp32":
        hold(opened.model.requires_grad_(False), opened.precision, torch.device("cpu"))
    save_model(
        opened.model, tokenizer, target, origin, precision or _held(opened, run), opened.head
    )


def open_classifier(name: str) -> Any:
    """Open a reward model's checkpoint or adapter as a float32 sequence classifier."""
    opened = open_model(name, as_stored=False)
    if opened.head is None:
        raise UsageError(f"{name} is no reward model: it has no score head.")
    model = opened.merged(torch.float32)
    hold(model, "fp32", torch.device("cpu"))
    return classifier_of(model, opened.head, load_tokenizer(ModelSettings(model=name)))


def _held(opened: Opened, run: Path | None) -> SavePrecision:
    """Return the precision in which the weights were held in training, or else are stored."""
    if opened.has_adapter and run:
        return "fp32" if opened.precision == "fp32" else "bf16"
    trained = [x for x in opened.model.parameters() if x.requires_grad and not opened.has_adapter]
    is_narrow = any(x.dtype == torch.bfloat16 for x in trained or opened.model.parameters())
    return "bf16" if is_narrow or opened.precision != "fp32" else "fp32"


def _start(base: str) -> dict[str, torch.Tensor]:
    """Sample the weights that a run began with, if they can still be had."""
    with suppress(UsageError):
        named = open_model(base, True).merged(torch.float32).named_parameters()
        return {name: sampled(weight) for name, weight in named if weight.is_floating_point()}
    return {}
