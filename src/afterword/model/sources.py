"""Open whatever a name stands for: a Hub model, a folder, a run, an adapter or a checkpoint."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from afterword._support import mapped
from afterword._support.generators import kept_generators
from afterword._support.pretrained import from_pretrained
from afterword.errors import UsageError
from afterword.model import pretrained
from afterword.model.blocks import network_of, towers_of
from afterword.model.holding import frozen_checksum, hold
from afterword.model.lora import lora_options, with_lora
from afterword.model.merging import Rounding, flattened
from afterword.runs.classifier import ScoreHead
from afterword.runs.stored_models import StoredCheckpoint, is_checkpoint, model_folder, run_config
from afterword.settings.model import FrozenPrecision

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Opened:
    """A model on the CPU, which is a peft model if the name stands for an adapter."""

    model: Any
    head: ScoreHead | None  # of a reward model
    files: str  # where its processor's files are, if it has any
    precision: FrozenPrecision = "fp32"  # of the base, while that adapter was trained

    @property
    def has_adapter(self) -> bool:
        return self.model is not network_of(self.model)

    def merged(self, dtype: torch.dtype, rounding: Rounding | None = None) -> Any:
        """Merge any adapter into its base, as that was held in training."""
        if not self.has_adapter:
            return self.model
        if self.precision != "fp32":
            hold(self.model.requires_grad_(False), self.precision, _CPU)
        return flattened(self.model, dtype, rounding or Rounding())


@kept_generators()
def open_model(name: str, as_stored: bool, text_only: bool = False) -> Opened:
    """Open a model. With `as_stored` its matrices keep their files' type, or else are float32."""
    name = model_folder(name)
    if is_checkpoint(name):
        opened = _open_checkpoint(StoredCheckpoint(Path(name)), as_stored)
    elif _is_adapter(name):
        opened = _open_adapter(name, as_stored)
    else:
        opened = Opened(*pretrained.read_model(name, as_stored, text_only), name)
    if Path(name).exists():  # an adapter that is added later names this as its base
        network_of(opened.model).name_or_path = str(Path(name).resolve())
    return opened


def open_shape(name: str, text_only: bool = False) -> Opened:
    """Build the model of this name on the meta device, with any adapter merged."""
    name = model_folder(name)
    if is_checkpoint(name):
        stored = StoredCheckpoint(Path(name))
        source = str(stored.about) if (stored.about / "config.json").exists() else stored.base()
        return open_shape(source, pretrained.is_text_only(stored.weight_names))
    if _is_adapter(name):
        return open_shape(_adapter_config(name).base_model_name_or_path)
    return Opened(*pretrained.read_model(name, False, text_only, on_meta=True), name)


def _is_adapter(name: str) -> bool:
    if Path(name).exists():
        return (Path(name) / "adapter_config.json").exists()
    with suppress(OSError, ValueError):  # loading it as a model will say what is wrong
        return transformers.utils.find_adapter_config_file(name) is not None
    return False


def _adapter_config(name: str) -> Any:
    import peft  # slow to import, and most runs do without

    config = from_pretrained(peft.PeftConfig, name)
    if not config.base_model_name_or_path:
        raise UsageError(f"The adapter {name} names no base model, as that was a Python object.")
    return config


def _open_base(name: str, as_stored: bool, text_only: bool, dtype: torch.dtype) -> Opened:
    base = open_model(name, as_stored, text_only)
    return replace(base, model=base.merged(dtype))


def _open_adapter(name: str, as_stored: bool) -> Opened:
    import peft

    config, folder = _adapter_config(name), Path(name)
    is_a_runs = folder.is_dir() and folder.resolve().name == "adapter"
    settings = run_config(folder.resolve().parent) if is_a_runs else {}
    precision = settings.get("frozen_precision", "fp32")
    weights = peft.load_peft_weights(name, device="cpu")
    base = _open_base(
        config.base_model_name_or_path,
        as_stored or precision != "fp32",
        pretrained.is_text_only(weights),
        _dtype(precision),
    )
    if (folder / "tokenizer_config.json").exists():  # as peft does, for tokens that it added
        tokens = len(from_pretrained(transformers.AutoTokenizer, name))
        if tokens > len(base.model.get_input_embeddings().weight):
            base.model.resize_token_embeddings(tokens)
    head = _score_head(weights.get("base_model.model.score.weight"))
    if head:
        config.task_type, config.modules_to_save = "CAUSAL_LM", None
    _read_stops(base.model, folder)
    try:
        model = peft.PeftModel.from_pretrained(base.model, name, config=config, torch_device="cpu")
    except (RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise UsageError(f"The adapter {name} does not fit its base model: {reason}") from None
    return Opened(model, head, base.files, precision)


def _open_checkpoint(stored: StoredCheckpoint, as_stored: bool) -> Opened:
    state, precision = stored.verified_state(), stored.frozen_precision
    opened = _self_contained(stored) or _on_its_base(stored, as_stored)
    weights = dict(opened.model.named_parameters())
    towers = tuple(f"{name}." for name in towers_of(network_of(opened.model)))
    # Earlier releases trained the towers too, with gradients of zero.
    unknown = [
        x for x in stored.weight_names if x not in weights and not any(t in x for t in towers)
    ]
    missing = [x for x in weights if "lora_" in x and x not in stored.weight_names]
    for name in unknown + missing:
        raise UsageError(f"{stored.path} and its base model differ in the weight {name}.")
    for name, weight in weights.items():
        if weight.is_floating_point():
            weight.requires_grad_(name in stored.weight_names)
    expected = state.get("model", {}).get("frozen weights")
    is_whole = all(weight.requires_grad for weight in weights.values())
    if expected and not is_whole and frozen_checksum(opened.model, precision) != expected:
        raise UsageError(
            f"{stored.base()} is no longer the base model that {stored.path} was trained on. "
            "Restore it."
        )
    for name in stored.weight_names & weights.keys():
        weights[name].data = stored.weight(name, weights[name].shape)
    mapped.mark(weights[name] for name in stored.weight_names & weights.keys())
    _read_stops(network_of(opened.model), stored.files)
    stored.warn_if_incomplete()
    files = str(stored.about) if stored.about.exists() else opened.files
    head = _score_head(stored.head("score.weight"))
    return Opened(opened.model, head, files, precision if opened.has_adapter else "fp32")


def _self_contained(stored: StoredCheckpoint) -> Opened | None:
    """Build the model from the checkpoint's own config, if the checkpoint has all its weights."""
    if stored.has_adapter or not (stored.about / "config.json").exists():
        return None
    config = from_pretrained(transformers.AutoConfig, str(stored.about))
    config.architectures = None  # a reward model trains as a language model
    model = pretrained.empty_model(config, pretrained.auto_class(config), str(stored.path))
    repeats = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(
        model.named_parameters()
    )
    is_whole = model.state_dict().keys() - repeats == stored.weight_names
    return Opened(model, None, str(stored.about)) if is_whole else None


def _on_its_base(stored: StoredCheckpoint, as_stored: bool) -> Opened:
    """Open the model that the run began with, and add the adapter that it trained, if any."""
    precision = stored.frozen_precision
    as_stored = as_stored or precision != "fp32"
    text_only = pretrained.is_text_only(stored.weight_names)
    dtype = _dtype(precision) if stored.has_adapter else torch.float32
    base = _open_base(stored.base(), as_stored, text_only, dtype)
    if (stored.about / "adapter_config.json").exists():
        import peft

        config = from_pretrained(peft.PeftConfig, str(stored.about))
        return replace(base, model=peft.get_peft_model(base.model, config))
    if not stored.has_adapter:
        return base
    settings = stored.settings
    if not settings.get("lora_rank"):
        raise UsageError(f"{stored.path} does not describe its adapter. Give the run's adapter/.")
    targets = settings.get("lora_targets", ["all-linear"])
    options = lora_options(settings["lora_rank"], settings.get("lora_alpha"), targets)
    return replace(base, model=with_lora(base.model, options))


def _read_stops(network: Any, folder: Path | None) -> None:
    """Take the generation config that was saved with the run, which has its stop tokens."""
    if folder and (file := folder / "generation_config.json").exists():
        saved = json.loads(file.read_text(encoding="utf-8"))
        network.generation_config = transformers.GenerationConfig.from_dict(saved)


def _score_head(weight: torch.Tensor | None) -> ScoreHead | None:
    if weight is None:
        return None
    head = ScoreHead(weight.shape[1])
    head.load_state_dict({"score.weight": weight})
    return head


def _dtype(precision: FrozenPrecision) -> torch.dtype:
    return torch.float32 if precision == "fp32" else torch.bfloat16
