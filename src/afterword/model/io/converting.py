"""Write any named model, a checkpoint too, as an ordinary model or adapter."""

from dataclasses import replace
from pathlib import Path

import torch

from afterword.chat.codec import Codec
from afterword.errors import UsageError
from afterword.model.blocks import network_of
from afterword.model.io.loading import load_tokenizer, origin_of
from afterword.model.io.saving import save_adapter, save_model
from afterword.model.io.sources import Opened, open_model
from afterword.model.io.stacking import stacked
from afterword.model.precision.frozen import hold
from afterword.runs.stored_models import resolve
from afterword.settings.model import ModelSettings, SavePrecision


def save_as_model(
    name: str, target: Path, *, as_adapter: bool = False, precision: SavePrecision | None = None
) -> None:
    """Write the named model into `target`, merged or as its adapter, with its tokenizer."""
    stored = resolve(name)
    stored.warn_if_unfinished()
    if stored.run and not stored.checkpoint and (stored.run / "adapter").is_dir():
        whole, adapter = resolve(str(stored.run)), resolve(str(stored.run / "adapter"))
        if as_adapter:
            stored = adapter
        elif not whole.checkpoint:  # a model/ in bfloat16 has lost what its adapter still holds
            stored = whole if precision == "bf16" else whole.flat()
    opened, tokenizer = open_model(stored, True), load_tokenizer(ModelSettings(model=name))
    origin = replace(origin_of(opened.model, opened.processor), prompting=stored.prompting)
    if stored.is_ours:  # earlier releases left the tokenizer's own EOS out
        Codec(tokenizer, network_of(opened.model)).save_stops()
    if as_adapter:
        if not opened.has_adapter:
            raise UsageError(f"{name} has no adapter: it was not trained with --lora-rank.")
        first, opened = stacked(stored, opened)
        origin = replace(
            origin,
            name=network_of(opened.model).name_or_path,
            revision=opened.model.active_peft_config.revision,
            precision=opened.precision,
            checksum=first.base_checksum or 0,
        )
        save_adapter(opened.model, tokenizer, target, origin, opened.head)
        return
    precision = precision or _lossless(opened)
    if opened.precision != "fp32":
        hold(opened.model.requires_grad_(False), opened.precision, torch.device("cpu"))
    save_model(opened.model, tokenizer, target, origin, precision, opened.head)


def _lossless(opened: Opened) -> SavePrecision:
    """Return the narrowest precision that keeps the weights as they are."""
    if opened.has_adapter:
        return "fp32"
    trained = [x for x in opened.model.parameters() if x.requires_grad]
    is_narrow = any(x.dtype == torch.bfloat16 for x in trained or opened.model.parameters())
    return "bf16" if is_narrow else "fp32"
