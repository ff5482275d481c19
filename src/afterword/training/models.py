"""A run's models, from its settings: loaded, or on the meta device for a plan."""

import copy
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from afterword._support.generators import kept_generators
from afterword.engine.loading import load_for_training, record_prompting
from afterword.model.backends.choose import backend_for
from afterword.model.forward.fast import FastPath
from afterword.model.forward.head import HeadShape
from afterword.model.io.loading import load_tokenizer, meta_model, meta_origin, note_processor
from afterword.model.io.training_spec import TrainingSpec, resolve_start
from afterword.model.layers.attention import NoFastPath
from afterword.model.lora import lora_options
from afterword.model.policy import Policy
from afterword.runs.prompting import prompting_of_store
from afterword.settings.model import ModelSettings
from afterword.settings.training import TrainSettings
from afterword.training.method import Method


def training_spec(settings: TrainSettings) -> TrainingSpec:
    return TrainingSpec(
        lora_options(settings.lora),
        settings.planning.shard,
        Path(settings.run.out).expanduser() if settings.is_resumed else None,
        is_reward_model=settings.run.algorithm == "reward_model",
        trains_tower=settings.lora.train_tower,
    )


def loaded_policy(settings: TrainSettings, device: torch.device) -> Policy:
    training, model = training_spec(settings), settings.policy.model
    policy = load_for_training(settings.policy, training, device)
    inherited = prompting_of_store(settings.flat().get("rollouts"))
    if inherited is None and isinstance(model, str):
        inherited = resolve_start(model, training).prompting
    record_prompting(policy, settings, inherited or {})
    return policy


def frozen_settings(settings: TrainSettings, source: object) -> ModelSettings:
    """Describe a model that does not train. A live one with no name has the policy's tokenizer."""
    has_name = isinstance(source, str) or bool(getattr(source, "name_or_path", None))
    tokenizer = None if has_name else load_tokenizer(settings.policy, training_spec(settings))
    return settings.policy.replace(model=source, tokenizer=tokenizer, processor_kwargs={})


@kept_generators()
def model_shape(settings: ModelSettings, training: TrainingSpec | None) -> nn.Module:
    """Build the model on the meta device, with any adapters."""
    return meta_model(settings, training)


def meta_policy(
    settings: ModelSettings, training: TrainingSpec | None, device: torch.device
) -> Policy:
    """Build a policy with no weights. As it cannot be probed, a standard model counts as fast."""
    dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
    tokenizer = load_tokenizer(settings, training)
    policy = Policy(model_shape(settings, training), tokenizer, dtype, fast=False)
    policy.origin, network = meta_origin(policy.model, settings, training), policy.network
    note_processor(policy, settings, training)
    policy.path.backend = backend = backend_for(device)
    with suppress(AttributeError, NoFastPath):
        if settings.fast_path and type(network.get_output_embeddings()) is nn.Linear:
            cap = getattr(network.config.get_text_config(), "final_logit_softcapping", None)
            shape = HeadShape(cap=cap)
            policy.path = FastPath(network, backend, shape, policy.codec.vocabulary, dtype)
    return policy


def on_meta(method: Method, settings: TrainSettings, device: torch.device) -> Method:
    """Give a copy of a method the policy that these settings describe, with no weights."""
    policy = meta_policy(settings.policy, training_spec(settings), device)
    learner = copy.copy(method.learner)
    frozen = {name for name, x in method.policy.named_parameters() if not x.requires_grad}
    for name, weight in policy.named_parameters():
        if name in frozen:  # perhaps by the method
            weight.requires_grad_(False)
    learner.reference = learner.reference and policy.frozen_copy()
    policy.layer_hook = method.policy.layer_hook
    return replace(method, policy=policy, learner=learner)
