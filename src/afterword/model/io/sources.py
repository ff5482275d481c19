"""Open the weights of a resolved model: plain files, an adapter or a checkpoint."""

import logging
from dataclasses import dataclass, replace

import torch
import transformers

from afterword._support.generators import kept_generators
from afterword.errors import UsageError
from afterword.model.blocks import is_peft, network_of, towers_of
from afterword.model.border import Network
from afterword.model.io import pretrained
from afterword.model.io.merging import Rounding, flattened
from afterword.model.io.peft_files import SCORE, adapter_weights, with_adapter
from afterword.model.lora import lora_options, with_lora
from afterword.model.precision import mapped
from afterword.model.precision.frozen import frozen_checksum, hold
from afterword.runs.classifier import ScoreHead
from afterword.runs.model_files import ModelFiles
from afterword.runs.stored_checkpoint import StoredCheckpoint
from afterword.runs.stored_models import StoredModel, resolve
from afterword.settings.model import FrozenPrecision
from afterword.settings.optimizer import LoraSettings

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Opened:
    """A model on the CPU, which is a peft model if the name stands for an adapter."""

    model: Network
    head: ScoreHead | None  # of a reward model
    source: ModelFiles  # from which these weights can be opened again
    processor: ModelFiles  # where its processor's files are, if it has any
    precision: FrozenPrecision = "fp32"  # of the base, while that adapter was trained
    base: ModelFiles | None = None  # of that adapter

    @property
    def has_adapter(self) -> bool:
        return is_peft(self.model)

    def merged(self, dtype: torch.dtype, rounding: Rounding | None = None) -> Network:
        """Merge any adapter into its base, as that was held in training."""
        model = self.model
        if self.has_adapter:
            if self.precision != "fp32":
                hold(model.requires_grad_(False), self.precision, _CPU)
            model = flattened(model, dtype, rounding or Rounding())
        model.name_or_path = self.source.name  # an adapter that is added later names this base
        return model


@kept_generators()
def open_model(model: str | StoredModel, as_stored: bool, text_only: bool = False) -> Opened:
    """Open a model. With `as_stored` its matrices keep their files' type, or else are float32."""
    stored = resolve(model) if isinstance(model, str) else model
    if stored.checkpoint:
        return _open_checkpoint(stored, stored.checkpoint, as_stored)
    if not stored.adapter_config:
        files = stored.files
        return Opened(*pretrained.read_model(files, as_stored, text_only), files, files)
    try:
        return _open_adapter(stored, as_stored)
    except UsageError as error:
        if stored.merged is None:
            raise
        if stored.flat() is stored:
            log.warning(
                "%s Until then the run's model/ is used, which was rounded to bfloat16.", error
            )
        return open_model(stored.merged, as_stored, text_only)


def open_shape(stored: StoredModel, text_only: bool = False) -> Opened:
    """Build a model on the meta device, with any adapter merged."""
    files = stored.files
    if stored.checkpoint:
        text_only = pretrained.is_text_only(stored.checkpoint.weight_names)
        files = ModelFiles(str(stored.checkpoint.about))
        if not files.find("config.json"):
            return open_shape(stored.base(), text_only)
    elif stored.adapter_config:
        try:
            return open_shape(stored.base())
        except UsageError:
            if stored.merged is None:
                raise
            return open_shape(stored.merged)
    return Opened(*pretrained.read_model(files, False, text_only, on_meta=True), files, files)


def _open_base(stored: StoredModel, as_stored: bool, text_only: bool) -> Opened:
    """Open the model that an adapter or a checkpoint lies on. Its own adapter is merged."""
    is_narrow = stored.frozen_precision != "fp32"
    source = stored.base().flat()
    if source.files == stored.files:
        raise UsageError(
            f"{stored.name} names itself as its base model. Name the one it was made on."
        )
    base = open_model(source, as_stored or is_narrow, text_only)
    dtype = torch.bfloat16 if is_narrow and stored.has_adapter else torch.float32
    return replace(base, model=base.merged(dtype))


def _open_adapter(stored: StoredModel, as_stored: bool) -> Opened:
    import peft  # slow to import, and most runs do without

    files, weights = stored.files, adapter_weights(stored.files)
    config = files.load(peft.PeftConfig)
    base = _open_base(stored, as_stored, pretrained.is_text_only(weights))
    if files.find("tokenizer_config.json"):  # as peft does, for tokens that it added
        tokens = len(files.load_tokenizer())
        is_added = tokens > len(base.model.get_input_embeddings().weight)
        has_rows = any(len(x) >= tokens for name, x in weights.items() if "lora_" not in name)
        if is_added and (has_rows or not stored.is_ours):  # a run may have had spare tokens
            base.model.resize_token_embeddings(tokens)
    head = _score_head(weights.get(SCORE))
    if head or base.head:
        saved = set(config.modules_to_save or ()) - {"score", "classifier"}
        config.task_type, config.modules_to_save = "CAUSAL_LM", sorted(saved) or None
    config.base_model_name_or_path, config.revision = base.source.name, base.source.revision
    _read_stops(base.model, files)
    model = with_adapter(base.model, files, config, apart=(SCORE,))
    if config.peft_type == "LORA":
        for name, weight in model.named_parameters():
            if "lora_" in name or "modules_to_save" in name:
                weight.requires_grad_(True)
        _check_base(model, stored, base.source, stored.base_checksum)
    precision = stored.frozen_precision
    # A run may have changed the processor's options.
    has_own = towers_of(network_of(model)) and pretrained.processor_files(files)
    processor = files if has_own else base.processor
    return Opened(model, head or base.head, files, processor, precision, base.source)


def _open_checkpoint(stored: StoredModel, checkpoint: StoredCheckpoint, as_stored: bool) -> Opened:
    state, trained = checkpoint.verified_state(), checkpoint.weight_names
    opened = _self_contained(checkpoint) or _on_its_base(stored, checkpoint, as_stored)
    weights = dict(opened.model.named_parameters())
    towers = tuple(f"{name}." for name in towers_of(network_of(opened.model)))
    # Earlier releases trained the towers too, with gradients of zero.
    unknown = [x for x in trained if x not in weights and not any(t in x for t in towers)]
    missing = [x for x in weights if "lora_" in x and x not in trained]
    for name in unknown + missing:
        raise UsageError(f"{checkpoint.path} and its base model differ in the weight {name}.")
    for name, weight in weights.items():
        if weight.is_floating_point():
            weight.requires_grad_(name in trained)
    if not all(weight.requires_grad for weight in weights.values()):
        checksum = state.get("model", {}).get("frozen weights")
        _check_base(opened.model, stored, opened.source, checksum)
    for name in trained & weights.keys():
        weights[name].data = checkpoint.weight(name, weights[name].shape)
    mapped.mark(weights[name] for name in trained & weights.keys())
    _read_stops(network_of(opened.model), stored.companions)
    processor = ModelFiles(str(checkpoint.about)) if checkpoint.about.exists() else opened.processor
    head = _score_head(checkpoint.head("score.weight"))
    if not checkpoint.about.exists() and stored.settings.get("algorithm") in ("ilql", "memory"):
        log.warning(
            "%s is from an earlier release, so it is the language model alone, without the "
            "run's Q heads or memory. For those, give the run's folder.",
            checkpoint.path,
        )
    if not opened.has_adapter:
        return Opened(opened.model, head, stored.files, processor)
    precision = stored.frozen_precision
    return Opened(opened.model, head, stored.files, processor, precision, opened.source)


def _check_base(
    model: Network, stored: StoredModel, base: ModelFiles, expected: int | None
) -> None:
    if expected and frozen_checksum(model, stored.frozen_precision) != expected:
        raise UsageError(
            f"{base.name} is no longer the base model that {stored.files.name} was trained on. "
            "Restore it."
        )


def _self_contained(checkpoint: StoredCheckpoint) -> Opened | None:
    """Build the model from the checkpoint's own config, if the checkpoint has all its weights."""
    about = ModelFiles(str(checkpoint.about))
    if checkpoint.has_adapter or not about.find("config.json"):
        return None
    config = about.load(transformers.AutoConfig)
    config.architectures = None  # a reward model trains as a language model
    model = pretrained.empty_model(config, pretrained.auto_class(config), str(checkpoint.path))
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    repeats = names - dict(model.named_parameters()).keys()
    is_whole = model.state_dict().keys() - repeats == checkpoint.weight_names
    return Opened(model, None, about, about) if is_whole else None


def _on_its_base(stored: StoredModel, checkpoint: StoredCheckpoint, as_stored: bool) -> Opened:
    """Open the model that the run began with, and add the adapter that it trained, if any."""
    base = _open_base(stored, as_stored, pretrained.is_text_only(checkpoint.weight_names))
    about, settings = ModelFiles(str(checkpoint.about)), stored.settings
    if about.find("adapter_config.json"):
        import peft

        config = about.load(peft.PeftConfig)
        config.base_model_name_or_path, config.revision = base.source.name, base.source.revision
        return replace(base, model=peft.get_peft_model(base.model, config))
    if not checkpoint.has_adapter:
        return base
    if not settings.get("lora_rank"):
        raise UsageError(
            f"{checkpoint.path} does not describe its adapter. Give the run's adapter/."
        )
    options = lora_options(LoraSettings.parse({x: settings.get(x) for x in LoraSettings.fields()}))
    assert options is not None
    return replace(base, model=with_lora(base.model, options))


def _read_stops(network: Network, files: ModelFiles | None) -> None:
    """Take the generation config that was saved with the run, which has its stop tokens."""
    saved = files.read_json("generation_config.json") if files else None
    if saved:
        network.generation_config = transformers.GenerationConfig.from_dict(saved)


def _score_head(weight: torch.Tensor | None) -> ScoreHead | None:
    if weight is None:
        return None
    if len(weight) != 1:
        raise UsageError("That adapter is a classifier's. Use it as --reward model:NAME:LABEL.")
    head = ScoreHead(weight.shape[1])
    head.load_state_dict({"score.weight": weight})
    return head
