"""Load a policy from a name, a folder or a live model, onto the right device."""

import copy
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import nn

from afterword._support.generators import kept_generators
from afterword.distributed.group import ProcessGroup
from afterword.errors import UsageError
from afterword.model.backends.choose import backend_for, choose_device, choose_precision
from afterword.model.blocks import is_peft, network_of, towers_of
from afterword.model.border import Network, Tokenizer
from afterword.model.io import pretrained
from afterword.model.io.sources import Opened, open_model, open_shape
from afterword.model.io.training_spec import TrainingSpec, resolve_start
from afterword.model.io.warm_start import starting_point
from afterword.model.lora import check_targets, with_lora
from afterword.model.origin import Origin
from afterword.model.policy import Policy
from afterword.model.precision import nf4, storage
from afterword.model.precision.frozen import frozen_checksum, hold, paged_out, twin_of
from afterword.model.vision import processors
from afterword.runs.model_files import ModelFiles
from afterword.runs.stored_models import resolve
from afterword.settings.model import FrozenPrecision, ModelSettings, narrowest


def load_tokenizer(settings: ModelSettings, training: TrainingSpec | None = None) -> Tokenizer:
    source = settings.tokenizer or settings.model
    if isinstance(source, nn.Module):
        source = getattr(source, "name_or_path", "")
        if not source:
            raise UsageError("This model was not loaded by name, so pass tokenizer= with it.")
    if not isinstance(source, str):
        return source.tokenizer if _is_processor(source) else source
    stored = resolve_start(source, training if source == settings.model else None)
    tokenizer = stored.tokenizer_files().load_tokenizer()
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty one
        raise UsageError(f"{source} has no tokenizer files. Name a model that has, as --tokenizer.")
    return tokenizer


def choose_frozen_precision(
    settings: ModelSettings, device: torch.device, training: TrainingSpec | None = None
) -> FrozenPrecision:
    """Resolve `auto`: bfloat16 off the CPU if matmuls are, or if a live base is so already.

    So is a model that would fill a third of an older GPU, such as a T4.
    LoRA on an earlier adapter holds the base as that adapter's run did.
    """
    if settings.frozen_precision != "auto":
        return settings.frozen_precision
    if isinstance(settings.model, nn.Module):
        is_all_frozen = training is None or training.lora
        frozen = (x for x in settings.model.parameters() if is_all_frozen or not x.requires_grad)
        if any(weight.dtype == torch.bfloat16 for weight in frozen):
            return "bf16"
    elif training and training.lora and isinstance(settings.model, str):
        stored = resolve_start(settings.model, training)
        if stored.has_adapter and stored.frozen_precision != "fp32":
            return stored.frozen_precision
    if device.type != "cpu" and choose_precision(settings.precision, device) == "bf16":
        return "bf16"
    if device.type == "cuda" and settings.precision == "auto" and isinstance(settings.model, str):
        # Such a GPU computes in float32. Widening each matrix is slower, but twice as much fits.
        with kept_generators():
            shape = meta_model(settings.replace(frozen_precision="fp32"), training)
        if sum(x.nbytes for x in shape.parameters()) > backend_for(device).total_bytes() / 3:
            return "bf16"
    return "fp32"


def load_policy(settings: ModelSettings, training: TrainingSpec | None = None) -> Policy:
    """Load a model with its tokenizer: ready for `training`, or else all frozen.

    Under `shard` a named model's layers stay in their files, until they are sharded.
    """
    tokenizer, device = load_tokenizer(settings, training), choose_device(settings.device)
    precision = choose_frozen_precision(settings, device, training)
    if precision == "nf4":
        nf4.library()
    lazily = training is not None and training.shard and isinstance(settings.model, str)
    matmuls = choose_precision(settings.precision, device)
    is_exact = precision == matmuls == "fp32"  # so that merging an adapter rounds nothing
    sharers = ProcessGroup.joined() if lazily else ProcessGroup()
    with pretrained.experts_on_disk(sharers) if lazily or precision == "nf4" else nullcontext():
        if training:
            model, origin = _for_training(settings.model, training, precision, is_exact)
        else:
            model, origin = _for_inference(settings, precision, is_exact)
    hold(model, origin.precision, device, lazily)
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}
    with paged_out(network_of(model)) if lazily else nullcontext():
        policy = Policy(
            model,
            tokenizer,
            dtype[matmuls],
            fast=settings.fast_path,
            triton=settings.triton,
            cuda_graphs=settings.cuda_graphs,
            max_batch_tokens=settings.max_batch_tokens,
            kv_cache_bytes=settings.kv_cache_gb and settings.kv_cache_gb * 1e9,
        )
    policy.origin = origin
    note_processor(policy, settings, training)
    if training:
        policy.codec.save_stops()
    return policy


def note_processor(policy: Policy, settings: ModelSettings, training: TrainingSpec | None) -> None:
    """Record what `allow_pictures` will need of the settings."""
    files = policy.origin.processor_files
    if _is_processor(settings.tokenizer):
        files = processors.files_of(settings.tokenizer)
    options = settings.processor_kwargs
    if options and not towers_of(policy.network):
        raise UsageError("processor_kwargs would be ignored: the model has no vision tower.")
    weights = (x for tower in towers_of(policy.network).values() for x in tower.parameters())
    trains = training is not None and any(weight.requires_grad for weight in weights)
    policy.origin = replace(
        policy.origin, processor_files=files, processor_options=options, trains_tower=trains
    )
    if training and training.shard:
        policy.refuse_pictures("a sharded model cannot be given one. Leave out --shard")


def meta_model(settings: ModelSettings, training: TrainingSpec | None = None) -> Network:
    """Build the model on the meta device, as `load_policy` would hold it. It reads no weights.

    `frozen_precision` must be resolved. A base that comes quantised is counted as nf4.
    """
    precision, meta = settings.frozen_precision, torch.device("meta")
    if isinstance(settings.model, str):
        stored = resolve_start(settings.model, training)
        opened = open_shape(stored if training and training.lora else stored.flat())
        model = _checked_kind(opened, settings.model, training).model
    else:
        model = copy.deepcopy(settings.model, _meta_weights(settings.model))
        for module in model.modules():
            if type(module).__module__.startswith("bitsandbytes."):
                module.__class__ = nn.Linear
    quantiser = getattr(getattr(model, "config", None), "quantization_config", None)
    method = dict(quantiser or {}).get("quant_method")
    if method in ("bitsandbytes", "torchao"):
        precision = "nf4"
    if training is None:
        model.requires_grad_(False)
    else:
        with meta:
            model = _made_trainable(model, precision, training)
    hold(model, precision, meta)
    return model


def origin_of(model: Network, processor: ModelFiles | None) -> Origin:
    """Note the model's name and, if it has towers, its processor's files."""
    network = network_of(model)
    found = pretrained.processor_files(processor) if processor and towers_of(network) else {}
    return Origin(name=getattr(network, "name_or_path", ""), processor_files=found)


def meta_origin(model: Network, settings: ModelSettings, training: TrainingSpec | None) -> Origin:
    """Describe the origin of a model that `meta_model` built."""
    if not isinstance(settings.model, str) or not towers_of(network_of(model)):
        return replace(_live_origin(model), precision=settings.frozen_precision)
    stored = resolve_start(settings.model, training)
    return replace(
        origin_of(model, open_shape(stored).processor), precision=settings.frozen_precision
    )


def _live_origin(model: Network) -> Origin:
    name = getattr(model, "name_or_path", "")
    return origin_of(model, resolve(name).files if name and towers_of(network_of(model)) else None)


def _is_processor(source: object) -> bool:
    return "image_processor" in getattr(source, "__dict__", ())


def _for_inference(
    settings: ModelSettings, precision: FrozenPrecision, is_exact: bool
) -> tuple[Network, Origin]:
    model = settings.model
    if not isinstance(model, str):
        pretrained.check_quantisation(model)
        model = twin_of(model, trains=False) if _is_compact(model, precision) else model
        return model, replace(_live_origin(model), precision=precision)
    stored = resolve(model)
    stored.warn_if_unfinished()
    if settings.frozen_precision == "auto" and stored.has_adapter:
        is_exact = is_exact and stored.frozen_precision == "fp32"
    opened = open_model(stored.flat() if is_exact else stored, as_stored=precision != "fp32")
    _checked_kind(opened, model, None)
    origin = origin_of(opened.model, opened.processor)
    if opened.has_adapter and not is_exact:  # it stays apart, as merging would round it
        precision = narrowest(precision, opened.precision)
    elif not _is_compact(opened.model, precision):
        return _unfrozen(opened.merged(torch.float32)), origin
    return opened.model.requires_grad_(False), replace(origin, precision=precision)


def _for_training(
    source: str | Network, training: TrainingSpec, precision: FrozenPrecision, is_exact: bool
) -> tuple[Network, Origin]:
    lora = training.lora
    if isinstance(source, str):
        opened = starting_point(source, training, precision, is_exact)
        _checked_kind(opened, source, training)
        model = opened.model if opened.has_adapter else _unfrozen(opened.model)
        base = opened.base if opened.base and opened.has_adapter else opened.source
        continues = opened.source.name if opened.has_adapter else None
        origin = origin_of(model, opened.processor)
        origin = replace(origin, revision=base.revision, continues=continues, head=opened.head)
    else:
        model = source
        pretrained.check_quantisation(model)
        origin = _live_origin(model)
    if training.shard and storage.has_foreign(model):
        raise UsageError(
            "shard cannot divide a model that comes quantised. Give its unquantised form, with "
            "--frozen-precision nf4."
        )
    if not origin.continues:
        model = _made_trainable(model, precision, training)
    elif lora and not training.resumes:
        check_targets(model, lora["target_modules"])
    if lora:
        model.active_peft_config.revision = origin.revision
    origin = replace(origin, precision=precision, checksum=frozen_checksum(model, precision))
    is_frozen = any(not weight.requires_grad for weight in model.parameters())
    if not isinstance(source, str) and is_frozen and _is_compact(model, precision):
        return twin_of(model, trains=True), replace(origin, live=model)
    return model, origin


def _made_trainable(model: Network, precision: FrozenPrecision, training: TrainingSpec) -> Network:
    """Add the adapters, or freeze the towers."""
    if training.trains_tower and not towers_of(network_of(model)):
        raise UsageError("train_tower would be ignored: the model has no vision tower.")
    if training.lora:
        if not training.resumes:  # a run that has begun goes on as it began
            check_targets(model, training.lora["target_modules"])
        return with_lora(model, training.lora)
    if not is_peft(model):
        if precision == "nf4" or storage.has_foreign(model):
            raise UsageError("Quantised weights cannot train. Give --lora-rank, to add adapters.")
        for tower in towers_of(model).values():
            tower.requires_grad_(training.trains_tower)
    return model


def _checked_kind(opened: Opened, name: str, training: TrainingSpec | None) -> Opened:
    """Refuse a reward model, unless it is to be trained further as one."""
    if opened.head is not None and not (training and training.is_reward_model):
        raise UsageError(f"{name} is a reward model. Use it as --reward model:{name}.")
    return opened


def _is_compact(model: Network, precision: FrozenPrecision) -> bool:
    return precision != "fp32" or storage.has_foreign(model)


def _unfrozen(model: Network) -> Network:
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
