"""Load the model that an engine trains."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from afterword._support.generators import kept_generators, seed_globals
from afterword.distributed.group import ProcessGroup
from afterword.distributed.torchrun import joined_until_exit
from afterword.errors import UsageError
from afterword.model.backends.choose import backend_for, choose_device, choose_precision
from afterword.model.blocks import blocks_of
from afterword.model.io.loading import choose_frozen_precision, load_policy
from afterword.model.io.training_spec import TrainingSpec
from afterword.model.lora import lora_options
from afterword.model.policy import Policy
from afterword.runs.prompting import prompting_of
from afterword.settings.base import Settings
from afterword.settings.data import PROMPTING
from afterword.settings.engine import EngineSettings
from afterword.settings.model import ModelSettings


def load_engine(settings: EngineSettings) -> tuple[Policy, Policy | None, ProcessGroup]:
    """Join any other processes, and load the policy and any reference."""
    device, planning = choose_device(settings.policy.device), settings.planning
    processes = joined_until_exit(backend_for(device).join_processes)
    if planning.shard and not torch.distributed.is_initialized():
        raise UsageError("shard would be ignored: start the program with torchrun.")
    training = TrainingSpec(
        lora_options(settings.lora), planning.shard, trains_tower=settings.lora.train_tower
    )
    resolved = settings.policy.replace(
        precision=choose_precision(settings.policy.precision, device),
        frozen_precision=choose_frozen_precision(settings.policy, device, training),
    )
    with kept_generators(device):
        policy = load_for_training(resolved, training, device)
    record_prompting(policy, settings, prompting_of(settings.policy.model) or {})
    reference = policy.frozen_copy() if settings.reference else None
    if planning.activation_checkpointing:
        policy.recomputed = blocks_of(policy.network, "activation_checkpointing")
    for sharded in filter(None, (policy, reference)) if planning.shard else ():
        sharded.shard(device, processes, planning.gather_for_sampling)
    return policy, reference, processes


def load_for_training(
    settings: ModelSettings, training: TrainingSpec, device: torch.device
) -> Policy:
    """Load a policy that starts from the same weights in every process."""
    seed_globals(settings.seed, device, 0, 0)
    if training.shard:  # a model that does not fit one device reaches it a shard at a time
        settings = settings.replace(device="cpu")
    return load_policy(settings, training)


def record_prompting(policy: Policy, settings: Settings, inherited: Mapping[str, Any]) -> None:
    """Note the settings of prompts that go with a model, with any that training does not use."""
    ignored = settings.ignored()
    own = {name: x for name, x in settings.flat().items() if name in set(PROMPTING) - set(ignored)}
    if "chat" in own and own.get("system_prompt") not in (None, "", inherited.get("system_prompt")):
        own["chat"] = True  # one that the user gave is refused unless the data are chats
    prompting = {name: value for name, value in {**inherited, **own}.items() if value}
    policy.origin = replace(policy.origin, prompting=prompting)
