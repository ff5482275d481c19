"""A run's models, from its settings: loaded, or on the meta device for a plan."""

import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from afterword._support.generators import kept_generators, seed_globals
from afterword.model.backends.choose import backend_for
from afterword.model.forward.fast import FastPath
from afterword.model.forward.head import HeadShape
from afterword.model.io.loading import load_policy, load_tokenizer, meta_model
from afterword.model.layers.attention import NoFastPath
from afterword.model.lora import lora_options
from afterword.model.origin import Origin
from afterword.model.policy import Policy
from afterword.runs.stored_models import resolve
from afterword.settings.model import ModelSettings
from afterword.settings.run import TrainSettings
from afterword.training.method import Method


def loaded_policy(settings: TrainSettings, device: torch.device, is_resume: bool) -> Policy:
    seed_globals(settings.seed, device, 0, 0)  # every process starts from the same weights
    if settings.shard:  # a model that does not fit one device reaches it a shard at a time
        settings = settings.model_copy(update={"device": "cpu"})
    return load_policy(settings, load_tokenizer(settings), _lora(settings), is_resume)


def frozen_settings(settings: TrainSettings, source: Any) -> ModelSettings:
    """Describe a model that does not train. A live one with no name has the policy's tokenizer."""
    shared: dict[str, Any] = {name: getattr(settings, name) for name in ModelSettings.model_fields}
    name: str = getattr(source, "name_or_path", "")
    tokenizer: Any = None if isinstance(source, str) or name else load_tokenizer(settings)
    return ModelSettings(**shared | {"model": source, "tokenizer": tokenizer})


def merged_policy(settings: TrainSettings, name: str) -> Policy:
    """Load a model that does not train in its merged form: a run's model/, or in float32."""
    stored = resolve(name)
    files = (stored.merged or stored).files
    own = frozen_settings(settings, files.name).model_copy(update={"precision": "fp32"})
    return load_policy(own, load_tokenizer(own)).requires_grad_(False)


@kept_generators()
def model_shape(settings: ModelSettings) -> nn.Module:
    """Build the model on the meta device, with any adapters."""
    return meta_model(settings, _lora(settings) if isinstance(settings, TrainSettings) else None)


def meta_policy(settings: ModelSettings, device: torch.device) -> Policy:
    """Build a policy with no weights. As it cannot be probed, a standard model counts as fast."""
    dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
    tokenizer = load_tokenizer(settings)
    policy = Policy(model_shape(settings), tokenizer, dtype, fast=False)
    policy.origin, network = Origin(settings.frozen_precision), policy.network
    policy.path.backend = backend = backend_for(device)
    with suppress(AttributeError, NoFastPath):
        if settings.fast_path and type(network.get_output_embeddings()) is nn.Linear:
            cap = getattr(network.config.get_text_config(), "final_logit_softcapping", None)
            shape = HeadShape(cap=cap)
            policy.path = FastPath(network, backend, shape, policy.codec.vocabulary, dtype)
    return policy


def on_meta(method: Method, settings: TrainSettings, device: torch.device) -> Method:
    """Give a copy of a method the policy that these settings describe, with no weights."""
    policy, learner = meta_policy(settings, device), copy.copy(method.learner)
    frozen = {name for name, x in method.policy.named_parameters() if not x.requires_grad}
    for name, weight in policy.named_parameters():
        if name in frozen:  # perhaps by the method
            weight.requires_grad_(False)
    learner.reference = learner.reference and policy.frozen_copy()
    policy.layer_hook = method.policy.layer_hook
    return replace(method, policy=policy, learner=learner)


def _lora(settings: TrainSettings) -> dict[str, Any] | None:
    rank = settings.lora_rank
    return lora_options(rank, settings.lora_alpha, settings.lora_targets) if rank else None
