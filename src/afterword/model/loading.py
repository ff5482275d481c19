"""Load a policy from a name, a folder or a live model, onto the right device."""

import copy
import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from afterword._support.pretrained import from_pretrained
from afterword._support.processes import Processes
from afterword.errors import UsageError
from afterword.model import nf4, pretrained, storage
from afterword.model.backends.choose import choose_device, choose_precision
from afterword.model.blocks import network_of, towers_of
from afterword.model.holding import frozen_checksum, hold, paged_out, twin_of
from afterword.model.lora import check_targets, with_lora
from afterword.model.merging import Rounding, sampled
from afterword.model.origin import Origin
from afterword.model.policy import Policy
from afterword.model.saving import MUCH_LOST
from afterword.model.sources import Opened, open_model, open_shape
from afterword.runs.folder import saved_steps
from afterword.runs.stored_models import StoredCheckpoint, tokenizer_folder, warn_if_stale
from afterword.settings.model import FrozenPrecision, ModelSettings
from afterword.settings.run import TrainSettings

log = logging.getLogger(__name__)

Lora = dict[str, Any] | None  # arguments of peft's LoraConfig


def load_tokenizer(settings: ModelSettings) -> Any:
    source = settings.tokenizer or settings.model
    if isinstance(source, nn.Module):
        source = getattr(source, "name_or_path", "")
        if not source:
            raise UsageError("This model was not loaded by name, so pass tokenizer= with it.")
    if not isinstance(source, str):
        return source
    tokenizer = from_pretrained(transformers.AutoTokenizer, tokenizer_folder(source))
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty one
        raise UsageError(f"{source} has no tokenizer files. Name a model that has, as --tokenizer.")
    return tokenizer


def choose_frozen_precision(settings: ModelSettings, device: torch.device) -> FrozenPrecision:
    """Resolve `auto`: bfloat16 off the CPU if matmuls are, or if a live base is so already."""
    if settings.frozen_precision != "auto":
        return settings.frozen_precision
    if isinstance(settings.model, nn.Module):
        is_all_frozen = not isinstance(settings, TrainSettings) or settings.lora_rank
        frozen = (x for x in settings.model.parameters() if is_all_frozen or not x.requires_grad)
        if any(weight.dtype == torch.bfloat16 for weight in frozen):
            return "bf16"
    is_bfloat16 = device.type != "cpu" and choose_precision(settings.precision, device) == "bf16"
    return "bf16" if is_bfloat16 else "fp32"


def load_policy(
    settings: ModelSettings, tokenizer: Any, lora: Lora = None, is_resume: bool = False
) -> Policy:
    """Load the policy: to be trained if these are a run's settings, and otherwise all frozen.

    Under `shard` a named model's layers stay in their files, until they are sharded.
    """
    device = choose_device(settings.device)
    precision = choose_frozen_precision(settings, device)
    if precision == "nf4":
        nf4.library()
    lazily = (
        isinstance(settings, TrainSettings) and settings.shard and isinstance(settings.model, str)
    )
    sharers = Processes.joined() if lazily else Processes()
    with pretrained.experts_on_disk(sharers) if lazily or precision == "nf4" else nullcontext():
        if isinstance(settings, TrainSettings):
            model, origin = _for_training(settings, precision, lora, is_resume)
        else:
            model, origin = _for_inference(settings, precision)
    hold(model, origin.precision, device, lazily)
    is_standard = isinstance(getattr(model, "config", None), transformers.PreTrainedConfig)
    if is_standard and getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default, sdpa, leaves the cap out
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}
    with paged_out(network_of(model)) if lazily else nullcontext():
        policy = Policy(
            model,
            tokenizer,
            dtype[choose_precision(settings.precision, device)],
            fast=settings.fast_path,
            max_batch_tokens=settings.max_batch_tokens,
            kv_cache_bytes=settings.kv_cache_gb and settings.kv_cache_gb * 1e9,
        )
    policy.origin = origin
    return policy


def meta_model(settings: ModelSettings, lora: Lora = None) -> Any:
    """Build the model on the meta device, as `load_policy` would hold it. It reads no weights.

    `frozen_precision` must be resolved. A base that comes quantised is counted as nf4.
    """
    precision, meta = settings.frozen_precision, torch.device("meta")
    if isinstance(settings.model, str):
        model = _language_model(open_shape(settings.model), settings.model).model
    else:
        model = copy.deepcopy(settings.model, _meta_weights(settings.model))
        for module in model.modules():
            if type(module).__module__.startswith("bitsandbytes."):
                module.__class__ = nn.Linear
    quantiser = getattr(getattr(model, "config", None), "quantization_config", None)
    method = dict(quantiser or {}).get("quant_method")
    if method in ("bitsandbytes", "torchao"):
        precision = "nf4"
    if not isinstance(settings, TrainSettings):
        model.requires_grad_(False)
    else:
        with meta:
            model = _made_trainable(model, precision, lora, is_resume=False)
    hold(model, precision, meta)
    return model


def origin_of(model: Any, files: str) -> Origin:
    """Note the model's name and, if it has towers, its processor's files."""
    network = network_of(model)
    found = pretrained.processor_files(files) if files and towers_of(network) else {}
    return Origin(name=getattr(network, "name_or_path", ""), processor_files=found)


def _for_inference(settings: ModelSettings, precision: FrozenPrecision) -> tuple[Any, Origin]:
    model = settings.model
    if not isinstance(model, str):
        pretrained.check_quantisation(model)
        model = twin_of(model, trains=False) if _is_compact(model, precision) else model
        return model, Origin(precision)
    warn_if_stale(model)
    opened = _language_model(open_model(model, as_stored=precision != "fp32"), model)
    if settings.frozen_precision == "auto" and opened.precision != "fp32":
        precision = opened.precision
    if _is_compact(opened.model, precision):  # an adapter stays apart, as merging would round it
        return opened.model.requires_grad_(False), Origin(precision)
    return _unfrozen(opened.merged(torch.float32)), Origin()


def _for_training(
    settings: TrainSettings, precision: FrozenPrecision, lora: Lora, is_resume: bool
) -> tuple[Any, Origin]:
    if isinstance(settings.model, str):
        model, files = _starting_point(settings, precision, lora, is_resume)
    else:
        model, files = settings.model, getattr(settings.model, "name_or_path", "")
        pretrained.check_quantisation(model)
    if settings.shard and any(map(storage.is_foreign, model.parameters())):
        raise UsageError(
            "shard cannot divide a model that comes quantised. Give its unquantised form, with "
            "--frozen-precision nf4."
        )
    model = _made_trainable(model, precision, lora, is_resume)
    origin = origin_of(model, files)
    origin = replace(origin, precision=precision, checksum=frozen_checksum(model, precision))
    if settings.save_precision == "bf16" and model is network_of(model):
        start = {name: sampled(x) for name, x in model.named_parameters() if x.requires_grad}
        origin = replace(origin, start=start)
    is_frozen = any(not weight.requires_grad for weight in model.parameters())
    if not isinstance(settings.model, str) and is_frozen and _is_compact(model, precision):
        return twin_of(model, trains=True), replace(origin, live=model)
    return model, origin


def _starting_point(
    settings: TrainSettings, precision: FrozenPrecision, lora: Lora, is_resume: bool
) -> tuple[Any, str]:
    """Open the named model. Its adapter is merged, and so is part of the KL's reference."""
    warn_if_stale(settings.model)
    # Earlier releases left some models' towers out, and such a run goes on without them.
    begun = list(saved_steps(Path(settings.out))) if is_resume else []
    text_only = bool(begun) and pretrained.is_text_only(StoredCheckpoint(begun[-1]).weight_names)
    opened = open_model(settings.model, precision != "fp32" or settings.shard, text_only)
    rounding, is_narrow = Rounding(), lora and precision != "fp32"
    _language_model(opened, settings.model)
    model = opened.merged(torch.bfloat16 if is_narrow else torch.float32, rounding)
    if is_narrow and rounding.share > MUCH_LOST:
        log.warning(
            "Merging the adapter of %s into a bfloat16 base rounds away about %.0f%% of what it "
            "had learnt. --frozen-precision fp32 keeps it.",
            settings.model,
            100 * rounding.share,
        )
    if opened.precision != "fp32":
        hold(model, "bf16" if is_narrow else "fp32", torch.device("cpu"))
    return _unfrozen(model), opened.files


def _made_trainable(model: Any, precision: FrozenPrecision, lora: Lora, is_resume: bool) -> Any:
    """Add the adapters, or freeze the towers."""
    if lora:
        if not is_resume:  # a run that has begun goes on as it began
            check_targets(model, lora["target_modules"])
        return with_lora(model, lora)
    if model is network_of(model):
        if precision == "nf4" or any(map(storage.is_foreign, model.parameters())):
            raise UsageError("Quantised weights cannot train. Give --lora-rank, to add adapters.")
        for tower in towers_of(model).values():
            tower.requires_grad_(False)
    return model


def _language_model(opened: Opened, name: str) -> Opened:
    if opened.head is not None:
        raise UsageError(f"{name} is a reward model. Use it as --reward model:{name}.")
    return opened


def _is_compact(model: Any, precision: FrozenPrecision) -> bool:
    return precision != "fp32" or any(map(storage.is_foreign, model.parameters()))


def _unfrozen(model: Any) -> Any:
    for weight in model.parameters():
        if weight.is_floating_point() and not storage.is_foreign(weight):
            weight.requires_grad_(True)
    return model


def _meta_weights(model: nn.Module) -> dict[int, torch.Tensor]:
    """Make an empty stand-in for each of a live model's tensors, by its id."""
    found = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    for weight in model.parameters():
        shape = getattr(getattr(weight, "quant_state", None), "shape", weight.shape)
        found[id(weight)] = nn.Parameter(torch.empty(shape, device="meta"), weight.requires_grad)
    return found
