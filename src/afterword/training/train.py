"""`afterword.train`: from settings to a finished run folder."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from afterword.errors import RunError, UsageError
from afterword.policy.loading import choose_device, choose_precision, load_policy, load_tokenizer
from afterword.policy.policy import Policy
from afterword.processes import joined
from afterword.runs.callback import Callback, Run
from afterword.runs.checkpoints import Checkpoints
from afterword.runs.display import Display
from afterword.runs.export import export_model
from afterword.runs.folder import RunFolder
from afterword.runs.terminal import messages
from afterword.runs.trackers import TRACKERS
from afterword.samples import as_rows
from afterword.settings.config_file import read_config, refuse_placeholders, storable
from afterword.settings.methods import train_settings
from afterword.settings.offline import ILQLSettings, SupervisedSettings
from afterword.settings.train import PolicyGradientSettings, TrainSettings
from afterword.training import offline_learners, pg_method, resuming
from afterword.training.interrupts import Interrupts
from afterword.training.loop import Loop, seed_globals
from afterword.training.method import Context, Method
from afterword.training.optimizer import Optimizer

log = logging.getLogger(__name__)

_BUILDERS: dict[type, Any] = {
    PolicyGradientSettings: pg_method.build,
    ILQLSettings: offline_learners.build_ilql,
    SupervisedSettings: offline_learners.build_supervised,
}


def train(
    *,
    config: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
    samples: Sequence[Any] | None = None,
    rewards: Sequence[float] | None = None,
    **settings: Any,
) -> Run:
    """Train `model` on `data` from `reward`, and leave the run in the folder `out`.

    Settings are the command's flags, with underscores; they win over those in the TOML file
    `config`. `model`, `tokenizer`, `data` and `reward` may be names or live objects. A live model
    is trained in place. For offline training, `samples` and `rewards` can stand for `data`.
    """
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UsageError(f"callbacks must be afterword.Callback objects; found {callback!r}.")
    given = read_config(os.fspath(config)) if config else {}
    given |= {name: value for name, value in settings.items() if value is not None}
    if samples is not None or rewards is not None:
        if samples is None or settings.get("data") is not None:
            raise UsageError("Give data, or samples with rewards. A reward function is `reward`.")
        given = {"algorithm": "ilql"} | given | {"data": as_rows(samples, rewards)}
    parsed, stored = _settings(given)
    device = choose_device(parsed.device)
    _fill_in(parsed, device)
    with ExitStack() as stack:
        processes = stack.enter_context(joined(device))
        level = logging.WARNING if parsed.quiet else logging.INFO
        stack.enter_context(messages(level if processes.is_first else logging.ERROR))
        stack.enter_context(_explained_failures())
        folder = RunFolder(parsed.out, writes=processes.is_first)
        folder.check_is_free(parsed.resume)
        context = Context(device, processes, partial(_load_policy, parsed))
        method = _BUILDERS[type(parsed)](parsed, context)
        processes.wait()
        stack.enter_context(folder.locked())
        if processes.is_first:
            folder.check_is_free(parsed.resume)  # again: another run may have finished meanwhile
        loop = _loop(parsed, context, method, folder, callbacks)
        _begin(loop, stored, given)
        for callback in loop.callbacks:
            callback.on_start(loop.run)
            stack.callback(callback.on_end, loop.run)
        loop.train(stack.enter_context(Interrupts()))
        _finish(loop)
    return loop.run


def _settings(given: dict[str, Any]) -> tuple[TrainSettings, dict[str, Any] | None]:
    """The settings, and those of the run that they resume, if they do."""
    stored = RunFolder(given["out"]).config() if given.get("resume") and "out" in given else None
    values = resuming.resumed_values(stored, given) if stored else given
    refuse_placeholders(values)
    return train_settings(values), stored


def _fill_in(settings: TrainSettings, device: torch.device) -> None:
    settings.precision = choose_precision(settings.precision, device)
    if settings.lr is None:
        settings.lr = 1e-4 if settings.lora_rank else 1e-5
    if settings.lora_alpha is None:
        settings.lora_alpha = 2.0 * settings.lora_rank


def _load_policy(settings: TrainSettings) -> Policy:
    seed_globals(settings.seed, step=0, rank=0)  # every process starts from the same weights
    lora = None
    if settings.lora_rank:
        targets = settings.lora_targets
        lora = {
            "r": settings.lora_rank,
            "lora_alpha": settings.lora_alpha,
            "target_modules": "all-linear" if targets == ["all-linear"] else targets,
        }
    return load_policy(settings, load_tokenizer(settings), lora)


def _loop(
    settings: TrainSettings,
    context: Context,
    method: Method,
    folder: RunFolder,
    callbacks: Sequence[Callback],
) -> Loop:
    policy, learner, lr = method.policy, method.learner, settings.lr or 0.0
    head_lr = lr if learner.head_lr is None else learner.head_lr
    modules = {"policy": (policy, lr), "heads": (learner.heads, head_lr)}
    optimizer = Optimizer(modules, settings, context.processes)  # type: ignore[arg-type]
    config = storable(settings.in_effect() | method.resolved)
    del config["resume"]
    own: list[Callback] = []
    if context.processes.is_first:
        own = [TRACKERS[name]() for name in settings.trackers]
        own += [] if settings.quiet else [Display()]
    run = Run(folder.path, config, policy.model, policy.codec.tokenizer)
    checkpoints = Checkpoints(folder.path, context.processes)
    return Loop(settings, context, method, optimizer, run, folder, checkpoints, [*own, *callbacks])


def _begin(loop: Loop, stored: dict[str, Any] | None, given: dict[str, Any]) -> None:
    settings, folder, source = loop.settings, loop.folder, loop.method.source
    state = loop.checkpoints.state()
    if stored:
        resuming.check_same_settings(stored, loop.run.settings, given)
    if state:
        resuming.check_same_data(state, source.digests, settings.steps)
        loop.restore(state)
    elif (folder.path / "model").exists():
        raise UsageError(f"The run in {folder.path} is finished, and kept no checkpoint to resume.")
    folder.begin(loop.run.settings, state["log_sizes"] if state else {})
    loop.context.processes.wait()
    loop.run.evaluations = list(folder.read("evals"))
    weights = sum(parameter.numel() for parameter in loop.optimizer.parameters.values())
    log.info(
        "Training %s weights of %s with %s, on %s in %s.",
        f"{weights:,}",
        settings.model if isinstance(settings.model, str) else type(settings.model).__name__,
        settings.algorithm,
        loop.context.device.type,
        settings.precision,
    )
    log.info("%s", source.description)
    if state:
        log.info("Resuming after step %d.", state["step"])


def _finish(loop: Loop) -> None:
    run = loop.run
    if loop.context.processes.is_first:
        loop.method.learner.export(run.folder)
        # An adapter that the user brought stays theirs; one that we added is merged.
        run.model = export_model(run.model, run.tokenizer, run.folder, not loop.settings.lora_rank)
    loop.context.processes.wait()
    log.info("The trained model is in %s.", run.folder / "model")


@contextmanager
def _explained_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        text = str(error).lower()
        if isinstance(error, UsageError | RunError):
            raise
        if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
            raise RunError(
                "Out of memory. Lower max_batch_tokens, which does not change the result, and "
                "continue with --resume; or start again with --lora-rank."
            ) from error
        if any(cause in text for cause in ("no space left", "quota exceeded", "file too large")):
            raise RunError(
                "The disk is full. The last checkpoint is whole: free some space, then continue "
                "with --resume."
            ) from error
        raise
