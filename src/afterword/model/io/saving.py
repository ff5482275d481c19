"""Save a model in the form that plain transformers loads, without ever holding a whole copy."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from afterword._support.pretrained import no_progress_bars
from afterword.model.blocks import is_peft, network_of
from afterword.model.border import Config, Network, Tokenizer
from afterword.model.io.merging import plain_tensors, untie
from afterword.model.origin import Origin
from afterword.model.patches.saving import as_in_files, save_own_code
from afterword.model.precision import storage
from afterword.runs.classifier import ScoreHead, add_score_to_adapter, as_classifier
from afterword.runs.export import write_weights
from afterword.runs.stored_models import ORIGIN_FILE, RECORD_FILE
from afterword.settings.model import SavePrecision


def held_precision(model: Network) -> SavePrecision:
    """Return bf16 if an adapter was trained on a compact base, and otherwise fp32."""
    is_compact = any(map(storage.is_compact, model.modules()))
    return "bf16" if is_compact and is_peft(model) else "fp32"


@no_progress_bars()
def save_model(
    model: Network,
    tokenizer: Tokenizer,
    folder: Path | None,
    origin: Origin,
    precision: SavePrecision,
    head: ScoreHead | None = None,
    *,
    to_nearest: bool = False,
) -> None:
    """Write the model, with any adapter merged, or with `head` a sequence classifier.

    Rounding to bfloat16 is stochastic, unless `to_nearest` asks for that of the matmuls.
    If it is sharded, every process must call this, and all but one with no folder.
    """
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    network = network_of(model)
    network = classifier_of(network, head, tokenizer) if head else network
    tensors = as_in_files(network, plain_tensors(network, dtype, to_nearest))
    if folder is None:
        for _ in tensors:
            pass
        return
    _save_companions(network, tokenizer, folder, origin)
    if origin.prompting is not None:
        on_hub = {"base": origin.name, "revision": origin.revision} if origin.revision else {}
        _write_json(folder / RECORD_FILE, on_hub | {"prompting": origin.prompting})
    if isinstance(network, transformers.PreTrainedModel):
        config = _plain_config(network, dtype)
        untie(config, network)
        config.save_pretrained(folder)
        save_own_code(network, folder, config)
    elif hasattr(model, "save_pretrained") and model is network and not _is_sharded(model):
        model.save_pretrained(folder)  # a class of the user's own, with its own files
        return
    write_weights(tensors, folder)


@no_progress_bars()
def save_adapter(
    model: Network,
    tokenizer: Tokenizer,
    folder: Path | None,
    origin: Origin,
    head: ScoreHead | None = None,
) -> None:
    """Write a peft model's adapter. If it is sharded, all call this, as they do `save_model`."""
    trained = storage.trained_weights(model) if _is_sharded(model) else None
    if folder is not None:
        _save_companions(network_of(model), tokenizer, folder, origin)
        model.save_pretrained(folder, state_dict=trained)
        if head:
            add_score_to_adapter(folder, head)
        for weights in folder.glob("*.safetensors"):  # which safetensors makes private
            shutil.copymode(folder / "tokenizer_config.json", weights)
        if origin.prompting is not None:
            _write_json(folder / RECORD_FILE, origin.record())


def describe_model(model: Network, tokenizer: Tokenizer, folder: Path, origin: Origin) -> None:
    """Write all that it takes to use a checkpoint as a model, besides the weights."""
    network = network_of(model)
    _save_companions(network, tokenizer, folder, origin)
    if isinstance(network, transformers.PreTrainedModel):
        _plain_config(network, torch.float32).save_pretrained(folder)
    if model is not network:
        model.peft_config[model.active_adapter].save_pretrained(folder)
    _write_json(folder / ORIGIN_FILE, origin.record())


def classifier_of(network: Network, head: ScoreHead, tokenizer: Tokenizer) -> Network:
    classifier = as_classifier(network, head, tokenizer)
    classifier.score = copy.deepcopy(head.score)  # not rounded to a compact body's type
    return classifier


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, default=str), encoding="utf-8")


def _is_sharded(model: Network) -> bool:
    return any(hasattr(weight, "full_tensor") for weight in model.parameters())


def _plain_config(network: Network, dtype: torch.dtype) -> Config:
    config = copy.deepcopy(network.config)
    config.architectures = [type(network).__name__.removeprefix("FSDP")]
    for part in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
        part.dtype = dtype
        vars(part).pop("quantization_config", None)
    return config


def _save_companions(network: Network, tokenizer: Tokenizer, folder: Path, origin: Origin) -> None:
    """Write the tokenizer with its template, the processor's files and the generation config."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save_pretrained(folder)
    origin.write_processor_files(folder)
    config = getattr(network, "generation_config", None)
    if config is not None:
        try:
            config.validate(strict=True)
        except ValueError:  # transformers loads such a one, but refuses to save it
            tokens = ("bos_token_id", "eos_token_id")
            config = type(config)(**{name: getattr(config, name) for name in tokens})
        config.save_pretrained(folder)
