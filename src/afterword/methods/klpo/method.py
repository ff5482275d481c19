"""KLPO: from settings to a source, which samples or reads a store, and a learner."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from afterword.errors import UsageError
from afterword.methods.common.online import OnlineSource
from afterword.methods.common.reference_kl import check_thinking_has_kl
from afterword.methods.common.reward_scales import RewardScales
from afterword.methods.common.setup import RolloutSetup
from afterword.methods.common.teacher import Teacher
from afterword.methods.klpo import records
from afterword.methods.klpo.learner import KLPO
from afterword.methods.klpo.recorder import Estimator, made_for
from afterword.methods.klpo.settings import KLPOSettings
from afterword.methods.klpo.source import StoreSource
from afterword.methods.klpo.store import Store
from afterword.model.pictures import allow_pictures
from afterword.training.method import Context, Method


def build(settings: KLPOSettings, context: Context) -> Method:
    check_thinking_has_kl(settings.kl, settings.kl.kl_coef or 0.0)
    if (
        settings.klpo.rollouts is None
        and settings.inputs.data is None
        and not settings.mixture.tasks
    ):
        raise UsageError("data is missing: give --data, or a store as --rollouts.")

    if settings.klpo.rollouts is None:
        return _online(settings, context)
    return _from_store(settings, context)


def _online(settings: KLPOSettings, context: Context) -> Method:
    settings.teaching.check_has_reward(settings.is_scored)
    setup = RolloutSetup(settings, context)
    policy, reused = setup.policy, settings.klpo.updates_per_batch > 1
    recording = records.Recording(policy, settings.records, records.has_frozen_head(policy), reused)
    if settings.groups.max_lag and recording.kind == "hidden" and not recording.head_is_frozen:
        raise UsageError(
            "A hidden record needs the output head that sampled it, which under max_lag may change "
            "within an episode. Give --record sparse, or --lora-rank."
        )
    recorder = recording.top_recorder if settings.servers.server else recording.recorder
    source = OnlineSource(settings, setup, recorder=recorder)
    learner = KLPO(context.engine, settings, setup.thinking, recording.estimator, recording.layers)
    learner.scales = RewardScales(setup.is_mixed)
    _add_teacher(learner, setup, context)
    completions = settings.run.prompts_per_step * settings.groups.group_size
    tokens = completions * settings.most_new_tokens
    learner.held_bytes = recording.held_bytes(tokens, 2 + reused * settings.klpo.max_age)
    resolved = {"record": recording.kind, **_resolved(recording.estimator)}
    return Method(policy, source, learner, setup.evaluation(), resolved)


def _from_store(settings: KLPOSettings, context: Context) -> Method:
    store = Store(Path(settings.klpo.rollouts).expanduser().absolute())  # users' code may chdir
    source = StoreSource(store, settings)
    settings = settings.replace(steps=source.steps, temperature=store.about["temperature"])
    setup = RolloutSetup(settings, context)
    policy, first = setup.policy, source.rollout(0)
    assert first.record is not None
    store.check_shares(policy.codec.identity())
    if source.has_pictures:
        allow_pictures(policy)
        policy.codec.processor_for(f"The store {store.path}")
    default = made_for(first.record, "stratified_safe")
    estimator = records.choose_estimator(settings.records, default, records.has_frozen_head(policy))
    estimator.check_can_read(first.record, f"The store {store.path}")
    if first.record.kind == "sparse" and settings.records.sizes_draws:
        raise UsageError(
            "budget and head_size would be ignored: the store's ids are already drawn."
        )
    layers = {}
    if estimator.correction == "moment" and not context.is_dry_run:
        layer = records.output_layer(policy, as_sampled=False)
        # Under shard the model is still on the CPU.
        bias = None if layer.bias is None else layer.bias.to(context.device)
        layers[layer.fingerprint] = replace(
            layer, weight=layer.weight.to(context.device), bias=bias
        )
        for head, name in source.heads.items():
            if head != layer.fingerprint:
                raise UsageError(
                    f"The rollout {name!r} has a moment record of another output head. "
                    "Train the model that it was collected from."
                )
    load = partial(store.head, device=context.device)
    learner = KLPO(context.engine, settings, setup.thinking, estimator, layers, load)
    learner.scales = RewardScales(is_mixed=len(source.tasks) > 1)
    _add_teacher(learner, setup, context)
    source.digests |= setup.digests
    resolved = _resolved(estimator)
    if first.record.kind == "sparse":  # its ids are already drawn
        resolved.pop("budget", None)
    return Method(policy, source, learner, setup.evaluation(), resolved)


def _add_teacher(learner: KLPO, setup: RolloutSetup, context: Context) -> None:
    settings = learner.settings
    if settings.teaching.teacher is not None:
        learner.teacher = Teacher(settings.teaching.teacher, settings, setup, context)
        learner.models = [learner.teacher.policy]


def _resolved(estimator: Estimator) -> dict[str, Any]:
    budget = {"budget": estimator.budget} if estimator.correction in records.BUDGETED else {}
    return {"correction": estimator.correction, **budget}
