"""Set a run up: the processes, the folder, the method, the optimiser and any resume."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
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
from afterword.model.backends.choose import choose_device, choose_precision
from afterword.model.io.loading import choose_frozen_precision
from afterword.rewards.workers import closing_workers
from afterword.runs.callback import Callback, Run
from afterword.runs.checkpoints import Checkpoints
from afterword.runs.display import Display
from afterword.runs.folder import RunFolder
from afterword.runs.trackers import trackers
from afterword.settings.config_file import storable
from afterword.settings.run import TrainSettings
from afterword.training.lifecycle import resuming
from afterword.training.lifecycle.live_model import apart_from_caller
from afterword.training.lifecycle.resuming import RunSpec
from afterword.training.lifecycle.setup import Build, MethodBuilder
from afterword.training.lifecycle.shutdown import MEMORY_CURE, describer, run_to_end
from afterword.training.loop import Loop
from afterword.training.method import Context, Method
from afterword.training.plan.target import Target, dry_run_device, is_here

log = logging.getLogger(__name__)


def train_method(build: Build, request: RunSpec, callbacks: Sequence[Callback]) -> Run:
    """Build a method, train it to its last step, and export its model."""
    settings = request.settings
    device = choose_device(settings.device)
    _fill_in(settings, device)
    with ExitStack() as stack:
        processes = stack.enter_context(joined(device))
        level = logging.WARNING if settings.quiet else logging.INFO
        stack.enter_context(messages(level if processes.is_first else logging.ERROR))
        stack.enter_context(explained_failures(MEMORY_CURE))
        if settings.deterministic:
            stack.enter_context(deterministic_kernels())
        stack.enter_context(closing_workers())
        # Sharding cannot be taken back, so such a model stays as the run leaves it.
        restorable = None if settings.shard else settings.model
        live = stack.enter_context(apart_from_caller(restorable, device))
        if settings.shard and not torch.distributed.is_initialized():
            raise UsageError("shard would be ignored: start the run with torchrun.")
        folder = RunFolder(settings.out, writes=processes.is_first)
        folder.check_is_free(settings.resume)
        if processes.is_first:
            displays = [] if settings.quiet else [Display()]
            callbacks = [*trackers(settings.trackers), Watchdog(), *displays, *callbacks]
        target = Target.find(device, _memory_limit(request), processes)
        context, method, plan = MethodBuilder(build, request, target).real(processes)
        processes.wait()
        stack.enter_context(atomic.locked(folder.path, folder.writes))
        if processes.is_first:
            folder.check_is_free(settings.resume)  # again: another run may have finished meanwhile
        loop = _build_loop(settings, context, method, folder, callbacks)
        _begin(loop, request)
        plan.announce()
        if live:
            live.has_trained = not settings.lora_rank
        run_to_end(loop)
        report = ", and its report in report.html beside it" if settings.report else ""
        log.info("The trained model is in %s%s.", folder.path / "model", report)
        loop.best.announce(loop.run.best, loop.run.evaluations)
    return loop.run


def dry_run(build: Build, request: RunSpec) -> dict[str, Any]:
    """Check all that needs no weights, and return the plan. Nothing is written."""
    settings, limit = request.settings, _memory_limit(request)
    with messages(logging.WARNING if settings.quiet else logging.INFO):
        target = Target.find(dry_run_device(settings.device, limit), limit, ProcessGroup())
        if settings.precision == "auto" and not is_here(target.device):
            settings.precision = "bf16"  # as on any recent GPU
        _fill_in(settings, target.device)
        if "out" in request.given:
            RunFolder(settings.out).check_is_free(settings.resume)
        plan = MethodBuilder(build, request, target).dry()
        method = plan.estimate.method
        if request.stored:
            config = _config(settings, method)
            resuming.check_same_settings(request, config, method.source.digests, knows_model=True)
        log.info("%s", method.source.description)
        plan.announce()
        return plan.report()


def _memory_limit(request: RunSpec) -> float | None:
    """Return the user's `device_memory`. One that a resumed run measured is measured again."""
    return request.settings.device_memory if "device_memory" in request.chosen else None


def _config(settings: TrainSettings, method: Method) -> dict[str, Any]:
    """Return the settings that a run stores."""
    config = storable(settings.in_effect() | method.resolved)
    if not settings.steers_lr:
        config["lr"] = first_lr(settings, method.policy)
    del config["resume"], config["dry_run"]
    return config


def _fill_in(settings: TrainSettings, device: torch.device) -> None:
    """Resolve the settings that were left open: the path, the precisions and alpha."""
    # Absolute, since users' code may change the working directory.
    settings.out = str(Path(settings.out).expanduser().absolute())
    settings.precision = choose_precision(settings.precision, device)
    settings.frozen_precision = choose_frozen_precision(settings, device)
    if settings.lora_alpha is None:
        settings.lora_alpha = 2.0 * settings.lora_rank


def _build_loop(
    settings: TrainSettings,
    context: Context,
    method: Method,
    folder: RunFolder,
    callbacks: Sequence[Callback],
) -> Loop:
    policy, learner, lr = method.policy, method.learner, first_lr(settings, method.policy)
    config = _config(settings, method)
    identity = resuming.model_identity(policy)  # while the weights are whole
    learner.heads.to(context.device)
    for sharded in filter(None, (policy, learner.reference)) if settings.shard else ():
        sharded.shard(context.device, context.processes, settings.gather_for_sampling)
    parts = {"policy": (policy, lr), **learner.parts(lr)}
    optimizer = Optimizer(parts, settings, context.processes, settings.steps)
    steers = settings.steers_lr and settings.lr == "auto"
    context.engine.train_with(optimizer, steers, settings.updates_per_step)

    run = Run(folder.path, config, policy.model, policy.codec.tokenizer)
    checkpoints = Checkpoints(folder.path, context.processes, describer(method))
    return Loop(settings, context, method, run, folder, checkpoints, callbacks, identity)


def _begin(loop: Loop, request: RunSpec) -> None:
    """Restore any checkpoint, prepare the folder, and announce the run."""
    settings, folder, source = loop.settings, loop.folder, loop.method.source
    name = settings.model if isinstance(settings.model, str) else type(settings.model).__name__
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
        settings.algorithm,
        loop.context.device.type,
        settings.precision,
    )
    log.info("%s", source.description)
    if state:
        log.info("Resuming after step %d.", state["step"])
