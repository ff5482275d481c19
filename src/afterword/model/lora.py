"""Add LoRA adapters to a model, with peft."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn

from afterword.errors import UsageError, suggestion
from afterword.model.blocks import towers_of
from afterword.model.border import Network
from afterword.settings.optimizer import LoraSettings

# peft refuses their `out_proj`, whose weight Mamba's fused kernels read without calling the layer.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def lora_options(settings: LoraSettings) -> dict[str, Any] | None:
    """Turn the LoRA settings into options for `with_lora`; None if all weights train."""
    rank, targets = settings.lora_rank, settings.lora_targets
    if not rank:
        return None
    return {
        "r": rank,
        "lora_alpha": settings.lora_alpha or 2.0 * rank,
        "target_modules": "all-linear" if targets == ["all-linear"] else targets,
        **({"in_towers": True} if settings.train_tower else {}),
    }


def check_targets(model: Network, targets: list[str] | str) -> None:
    """Refuse a LoRA target that names no layer; peft is content if any one matches."""
    names = [name for name, _ in model.named_modules()]
    for target in targets if isinstance(targets, list) else ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            layers = (n for n, m in model.named_modules() if getattr(m, "weight", None) is not None)
            hint = suggestion(target, sorted({name.rpartition(".")[2] for name in layers}))
            raise UsageError(f"lora_targets has {target!r}, which names no layer. {hint}")


def with_lora(model: Network, options: dict[str, Any]) -> Network:
    """Add adapters. The options are those of peft's LoraConfig, and `in_towers`."""
    import peft  # slow to import, and most runs do without

    options = dict(options)
    in_towers = options.pop("in_towers", False)
    if isinstance(model, peft.PeftModel):
        raise UsageError("The model already has an adapter, which will train. Leave lora_rank out.")
    try:
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            fan_in_fan_out=any(isinstance(m, transformers.Conv1D) for m in model.modules()),
            exclude_modules=_excluded(model, options["target_modules"], in_towers),
            **options,
        )
        with _seeming_float32(model):
            return peft.get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"lora_targets does not fit this model: {error}") from error


def _excluded(model: Network, targets: list[str] | str, in_towers: bool) -> str | None:
    """Return a pattern for the layers that get no adapter, though the targets name them."""
    patterns = [rf"{re.escape(name)}(\..*)?" for name in towers_of(model) if not in_towers]
    if targets == "all-linear":
        # Such a router is an nn.Linear by class, but returns more than one tensor.
        routers = (
            name.rpartition(".")[2]
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear) and "Router" in type(module).__name__
        )
        patterns += sorted({rf".*\.{name}" for name in routers})
        if getattr(getattr(model, "config", None), "model_type", None) in _MAMBAS:
            patterns.append(r".*\.out_proj")
    return "|".join(patterns) or None


@contextmanager
def _seeming_float32(model: nn.Module) -> Iterator[None]:
    """Hide 2-byte weights behind float32 ones of no size: peft rounds new adapters to the base."""
    narrow = [
        (weight, weight.data)
        for weight in model.parameters()
        if type(weight) is nn.Parameter and weight.dtype in (torch.bfloat16, torch.float16)
    ]
    try:
        for weight, data in narrow:
            weight.data = data.new_zeros((), dtype=torch.float32).expand(data.shape)
        yield
    finally:
        for weight, data in narrow:
            weight.data = data
