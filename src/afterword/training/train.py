"""Set a run up: the processes, the folder, the method, the optimiser and any resume."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from afterword._support import atomic
from afterword._support.determinism import deterministic_kernels
from afterword._support.terminal import messages
from afterword.distributed.group import ProcessGroup
from afterword.distributed.torchrun import joined
from afterword.doctor.watchdog import Watchdog
from afterword.engine.default_lr import first_lr
from afterword.engine.optimizer import Optimizer
from afterword.errors import UsageError, explained_failures
from afterword.model.backends.choose import backend_for, choose_device, choose_precision
from afterword.model.io.loading import choose_frozen_precision
from afterword.rewards.workers import closing_workers
from afterword.runs.callback import Callback, Run
from afterword.runs.checkpoints import Checkpoints
from afterword.runs.display import Display
from afterword.runs.folder import RunFolder
from afterword.runs.trackers import trackers
from afterword.settings.config_file import storable
from afterword.settings.training import TrainSettings
from afterword.training.lifecycle import resuming
from afterword.training.lifecycle.live_model import apart_from_caller
from afterword.training.lifecycle.setup import Build, MethodBuilder
from afterword.training.lifecycle.shutdown import MEMORY_CURE, describer, export, saved_on_failure
from afterword.training.loop import Loop
from afterword.training.method import Context, Method
from afterword.training.models import training_spec
from afterword.training.plan.target import Target, dry_run_device, is_here
from afterword.training.run_spec import RunSpec
from afterword.view.report import Reporter

log = logging.getLogger(__name__)


def train_method(build: Build, request: RunSpec, callbacks: Sequence[Callback]) -> Run:
    """Build a method, train it to its last step, and export its model."""
    device = choose_device(request.settings.policy.device)
    request = _filled_in(request, device)
    settings = request.settings
    with ExitStack() as stack:
        processes = stack.enter_context(joined(backend_for(device).join_processes))
        level = logging.WARNING if settings.run.quiet else logging.INFO
        stack.enter_context(messages(level if processes.is_first else logging.ERROR))
        stack.enter_context(explained_failures(MEMORY_CURE))
        if settings.run.deterministic:
            stack.enter_context(deterministic_kernels())
        stack.enter_context(closing_workers())
        # Sharding cannot be taken back, so such a model stays as the run leaves it.
        restorable = None if settings.planning.shard else settings.policy.model
        live = stack.enter_context(apart_from_caller(restorable, device))
        if settings.planning.shard and not torch.distributed.is_initialized():
            raise UsageError("shard would be ignored: start the run with torchrun.")
        folder = RunFolder(settings.run.out, writes=processes.is_first)
        folder.check_is_free(settings.run.resume)
        if processes.is_first:
            displays = [] if settings.run.quiet else [Display()]
            watchers = [Watchdog(), Reporter()] if settings.run.report else [Watchdog()]
            callbacks = [*trackers(settings.run.trackers), *watchers, *displays, *callbacks]
        target = Target.find(device, _memory_limit(request), processes)
        settings, context, method, plan = MethodBuilder(build, request, target).real(processes)
        processes.wait()
        stack.enter_context(atomic.locked(folder.path, folder.writes))
        if processes.is_first:
            # Again, as another run may have finished meanwhile.
            folder.check_is_free(settings.run.resume)
        loop = _build_loop(settings, context, method, folder, callbacks)
        _begin(loop, replace(request, settings=settings))
        plan.announce()
        if live:
            live.has_trained = not settings.lora.lora_rank
        with saved_on_failure(loop) as interrupts:
            with method.policy.path.backend.training_allocator():
                loop.train(interrupts)
            export(loop)
        report = ", and its report in report.html beside it" if settings.run.report else ""
        log.info("The trained model is in %s%s.", folder.path / "model", report)
        loop.best.announce(loop.run.best, loop.run.evaluations)
    return loop.run


def plan_method(build: Build, request: RunSpec) -> dict[str, Any]:
    """Check all that needs no weights, and return the plan. Nothing is written."""
    settings, limit = request.settings, _memory_limit(request)
    with messages(logging.WARNING if settings.run.quiet else logging.INFO):
        target = Target.find(dry_run_device(settings.policy.device, limit), limit, ProcessGroup())
        if settings.policy.precision == "auto" and not is_here(target.device):
            request = replace(request, settings=settings.replace(precision="bf16"))  # a recent GPU
        request = _filled_in(request, target.device)
        if "out" in request.given:
            RunFolder(settings.run.out).check_is_free(settings.run.resume)
        settings, plan = MethodBuilder(build, request, target).dry()
        method = plan.estimate.method
        if request.stored:
            request, config = replace(request, settings=settings), _config(settings, method)
            resuming.check_same_settings(request, config, method.source.digests, knows_model=True)
        log.info("%s", method.source.description)
        plan.announce()
        return plan.report()


def _memory_limit(request: RunSpec) -> float | None:
    """Return the user's `device_memory`. One that a resumed run measured is measured again."""
    return request.settings.planning.device_memory if "device_memory" in request.chosen else None


def _config(settings: TrainSettings, method: Method) -> dict[str, Any]:
    """Return the settings that a run stores."""
    config = storable(settings.in_effect())
    if not settings.steers_lr:
        config["lr"] = first_lr(settings.optimizer, method.policy, settings.lr_share)
    del config["resume"], config["dry_run"]
    return config


def _filled_in(request: RunSpec, device: torch.device) -> RunSpec:
    """Resolve the settings that were left open: the path, the precisions and alpha."""
    settings = request.settings
    resolved = settings.replace(
        out=str(Path(settings.run.out).expanduser().absolute()),  # users' code may change directory
        precision=choose_precision(settings.policy.precision, device),
        frozen_precision=choose_frozen_precision(settings.policy, device, training_spec(settings)),
        lora_alpha=settings.lora.lora_alpha or 2.0 * settings.lora.lora_rank,
    )
    return replace(request, settings=resolved)


def _build_loop(
    settings: TrainSettings,
    context: Context,
    method: Method,
    folder: RunFolder,
    callbacks: Sequence[Callback],
) -> Loop:
    policy, learner = method.policy, method.learner
    lr = first_lr(settings.optimizer, policy, settings.lr_share)
    config = _config(settings, method)
    identity = policy.identity()  # while the weights are whole
    learner.heads.to(context.device)
    for sharded in filter(None, (policy, learner.reference)) if settings.planning.shard else ():
        sharded.shard(context.device, context.processes, settings.planning.gather_for_sampling)
    parts = {"policy": (policy, lr), **learner.parts(lr)}
    optimizer = Optimizer(parts, settings.optimizer, context.processes, settings.run.steps)
    steers = settings.steers_lr and settings.optimizer.lr == "auto"
    context.engine.train_with(optimizer, steers, settings.updates_per_step)

    run = Run(folder.path, config, policy.model, policy.codec.tokenizer)
    checkpoints = Checkpoints(folder.path, context.processes, describer(method))
    return Loop(settings, context, method, run, folder, checkpoints, callbacks, identity)


def _begin(loop: Loop, request: RunSpec) -> None:
    """Restore any checkpoint, prepare the folder, and announce the run."""
    settings, folder, source = loop.settings, loop.folder, loop.method.source
    name = settings.policy.name
    state = loop.checkpoints.state() or {}
    if request.stored:
        knows_model = "model" in state
        resuming.check_same_settings(request, loop.run.settings, source.digests, knows_model)
    if state:
        resuming.check_same_data(state, source.digests, settings)
        resuming.check_same_model(state, loop.model_identity, name)
        loop.restore(state)
    elif (folder.path / "model").exists():
        raise UsageError(f"The run in {folder.path} is finished, and kept no checkpoint to resume.")
    folder.begin(request.config(loop.run.settings), state.get("step"), not state.get("unevaluated"))
    loop.context.processes.wait()
    loop.run.evaluations = list(folder.read("evals"))
    weights = sum(parameter.numel() for parameter in loop.optimizer.parameters.values())
    log.info(
        "Training %s weights of %s with %s, on %s in %s.",
        f"{weights:,}",
        name,
        settings.run.algorithm,
        loop.context.device.type,
        settings.policy.precision,
    )
    log.info("%s", source.description)
    if state:
        log.info("Resuming after step %d.", state["step"])
