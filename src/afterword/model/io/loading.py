"""Load a policy from a name, a folder or a live model, onto the right device."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn

from afterword.distributed.group import ProcessGroup
from afterword.errors import UsageError
from afterword.model.backends.choose import choose_device, choose_precision
from afterword.model.blocks import network_of, towers_of
from afterword.model.io import pretrained
from afterword.model.io.merging import sampled
from afterword.model.io.sources import Opened, open_model, open_shape
from afterword.model.io.warm_start import resolve_model, starting_point
from afterword.model.lora import check_targets, with_lora
from afterword.model.origin import Origin
from afterword.model.policy import Policy
from afterword.model.precision import nf4, storage
from afterword.model.precision.frozen import frozen_checksum, hold, paged_out, twin_of
from afterword.runs.model_files import ModelFiles
from afterword.runs.prompting import prompting_of_store
from afterword.runs.stored_models import resolve
from afterword.settings.model import FrozenPrecision, ModelSettings, narrowest
from afterword.settings.run import TrainSettings
from afterword.settings.sampling import PROMPTING

Lora = dict[str, Any] | None  # arguments of peft's LoraConfig


def load_tokenizer(settings: ModelSettings) -> Any:
    source = settings.tokenizer or settings.model
    if isinstance(source, nn.Module):
        source = getattr(source, "name_or_path", "")
        if not source:
            raise UsageError("This model was not loaded by name, so pass tokenizer= with it.")
    if not isinstance(source, str):
        return source
    stored = resolve_model(settings) if source == settings.model else resolve(source)
    tokenizer = stored.tokenizer_files().load_tokenizer()
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty one
        raise UsageError(f"{source} has no tokenizer files. Name a model that has, as --tokenizer.")
    return tokenizer


def choose_frozen_precision(settings: ModelSettings, device: torch.device) -> FrozenPrecision:
    """Resolve `auto`: bfloat16 off the CPU if matmuls are, or if a live base is so already.

    LoRA on an earlier adapter holds the base as that adapter's run did.
    """
    if settings.frozen_precision != "auto":
        return settings.frozen_precision
    if isinstance(settings.model, nn.Module):
        is_all_frozen = not isinstance(settings, TrainSettings) or settings.lora_rank
        frozen = (x for x in settings.model.parameters() if is_all_frozen or not x.requires_grad)
        if any(weight.dtype == torch.bfloat16 for weight in frozen):
            return "bf16"
    elif (
        isinstance(settings, TrainSettings)
        and settings.lora_rank
        and isinstance(settings.model, str)
    ):
        stored = resolve_model(settings)
        if stored.has_adapter and stored.frozen_precision != "fp32":
            return stored.frozen_precision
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
    matmuls = choose_precision(settings.precision, device)
    is_exact = precision == matmuls == "fp32"  # so that merging an adapter rounds nothing
    sharers = ProcessGroup.joined() if lazily else ProcessGroup()
    with pretrained.experts_on_disk(sharers) if lazily or precision == "nf4" else nullcontext():
        if isinstance(settings, TrainSettings):
            model, origin = _for_training(settings, precision, lora, is_resume, is_exact)
        else:
            model, origin = _for_inference(settings, precision, is_exact)
    hold(model, origin.precision, device, lazily)
    is_standard = isinstance(getattr(model, "config", None), transformers.PreTrainedConfig)
    if is_standard and getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default, sdpa, leaves the cap out
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}
    with paged_out(network_of(model)) if lazily else nullcontext():
        policy = Policy(
            model,
            tokenizer,
            dtype[matmuls],
            fast=settings.fast_path,
            max_batch_tokens=settings.max_batch_tokens,
            kv_cache_bytes=settings.kv_cache_gb and settings.kv_cache_gb * 1e9,
        )
    policy.origin = origin
    if isinstance(settings, TrainSettings):
        policy.codec.save_stops()
    return policy


def meta_model(settings: ModelSettings, lora: Lora = None) -> Any:
    """Build the model on the meta device, as `load_policy` would hold it. It reads no weights.

    `frozen_precision` must be resolved. A base that comes quantised is counted as nf4.
    """
    precision, meta = settings.frozen_precision, torch.device("meta")
    if isinstance(settings.model, str):
        stored = resolve_model(settings)
        model = _checked_kind(open_shape(stored if lora else stored.flat()), settings).model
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


def origin_of(model: Any, processor: ModelFiles | None) -> Origin:
    """Note the model's name and, if it has towers, its processor's files."""
    network = network_of(model)
    found = pretrained.processor_files(processor) if processor and towers_of(network) else {}
    return Origin(name=getattr(network, "name_or_path", ""), processor_files=found)


def _for_inference(
    settings: ModelSettings, precision: FrozenPrecision, is_exact: bool
) -> tuple[Any, Origin]:
    model = settings.model
    if not isinstance(model, str):
        pretrained.check_quantisation(model)
        model = twin_of(model, trains=False) if _is_compact(model, precision) else model
        return model, Origin(precision)
    stored = resolve(model)
    stored.warn_if_unfinished()
    if settings.frozen_precision == "auto" and stored.has_adapter:
        is_exact = is_exact and stored.frozen_precision == "fp32"
    opened = open_model(stored.flat() if is_exact else stored, as_stored=precision != "fp32")
    _checked_kind(opened, settings)
    if opened.has_adapter and not is_exact:  # it stays apart, as merging would round it
        return opened.model.requires_grad_(False), Origin(narrowest(precision, opened.precision))
    if _is_compact(opened.model, precision):
        return opened.model.requires_grad_(False), Origin(precision)
    return _unfrozen(opened.merged(torch.float32)), Origin()


def _for_training(
    settings: TrainSettings, precision: FrozenPrecision, lora: Lora, is_resume: bool, is_exact: bool
) -> tuple[Any, Origin]:
    if isinstance(settings.model, str):
        opened = _checked_kind(starting_point(settings, precision, lora, is_exact), settings)
        model = opened.model if opened.has_adapter else _unfrozen(opened.model)
        base = opened.base if opened.base and opened.has_adapter else opened.source
        continues = opened.source.name if opened.has_adapter else None
        origin = origin_of(model, opened.processor)
        origin = replace(origin, revision=base.revision, continues=continues, head=opened.head)
    else:
        model = settings.model
        pretrained.check_quantisation(model)
        name = getattr(model, "name_or_path", "")
        has_processor = name and towers_of(network_of(model))
        origin = origin_of(model, resolve(name).files if has_processor else None)
    if settings.shard and any(map(storage.is_foreign, model.parameters())):
        raise UsageError(
            "shard cannot divide a model that comes quantised. Give its unquantised form, with "
            "--frozen-precision nf4."
        )
    if not origin.continues:
        model = _made_trainable(model, precision, lora, is_resume)
    elif lora and not is_resume:
        check_targets(model, lora["target_modules"])
    if lora:
        model.active_peft_config.revision = origin.revision
    checksum, prompting = frozen_checksum(model, precision), _prompting(settings)
    origin = replace(origin, precision=precision, checksum=checksum, prompting=prompting)
    if settings.save_precision == "bf16" and model is network_of(model):
        start = {name: sampled(x) for name, x in model.named_parameters() if x.requires_grad}
        origin = replace(origin, start=start)
    is_frozen = any(not weight.requires_grad for weight in model.parameters())
    if not isinstance(settings.model, str) and is_frozen and _is_compact(model, precision):
        return twin_of(model, trains=True), replace(origin, live=model)
    return model, origin


def _prompting(settings: TrainSettings) -> dict[str, Any]:
    """Return the run's settings of prompts, and those that it inherits but has no use for."""
    inherited = prompting_of_store(dict(settings).get("rollouts"))
    if inherited is None and isinstance(settings.model, str):
        inherited = resolve_model(settings).prompting
    inherited = inherited or {}
    unused = settings.unused()
    own = {name: value for name, value in settings if name in PROMPTING and name not in unused}
    if "chat" in own and own.get("system_prompt") not in (None, "", inherited.get("system_prompt")):
        own["chat"] = True  # one that the user gave is refused unless the data are chats
    return {name: value for name, value in (inherited | own).items() if value}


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


def _checked_kind(opened: Opened, settings: ModelSettings) -> Opened:
    """Refuse a reward model, unless it is to be trained further as one."""
    trains_one = isinstance(settings, TrainSettings) and settings.algorithm == "reward_model"
    if opened.head is not None and not trains_one:
        name = settings.model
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
