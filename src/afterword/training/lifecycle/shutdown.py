"""End a run: export the model, or on failure save the last finished step and say why."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from afterword._support import atomic
from afterword.distributed.group import OtherProcessFailed, ProcessGroup
from afterword.errors import RunError, UsageError, explained_failures
from afterword.model.io.merging import merged_in_place
from afterword.model.io.saving import (
    classifier_of,
    describe_model,
    held_precision,
    save_adapter,
    save_model,
)
from afterword.model.io.sources import open_model
from afterword.model.precision.storage import is_foreign
from afterword.runs.checkpoints import ABOUT, FolderHook
from afterword.runs.classifier import ScoreHead
from afterword.runs.export import publish
from afterword.runs.folder import saved_steps
from afterword.training.interrupts import Interrupts
from afterword.training.lifecycle.merged_copy import saves_merged
from afterword.training.loop import Loop
from afterword.training.method import Method
from afterword.user_code.functions import describe

log = logging.getLogger(__name__)

MEMORY_CURE = (
    "Continue with --resume and a lower max_batch_tokens or kv_cache_gb, or with "
    "--activation-checkpointing: none changes the result. Or start again with --lora-rank."
)


@contextmanager
def saved_on_failure(loop: Loop) -> Iterator[Interrupts]:
    """Run the body between `on_start` and `on_end`, and save its last finished step if it fails."""
    with explained_failures(MEMORY_CURE, lambda: _after_full_disk(loop)), ExitStack() as endings:
        interrupts = endings.enter_context(Interrupts())
        for callback in loop.callbacks:
            callback.on_start(loop.run)
            endings.callback(callback.on_end, loop.run)
        endings.callback(loop.method.source.close)
        with _saving(loop, interrupts):
            yield interrupts


def describer(method: Method) -> FolderHook:
    """Return what adds to a checkpoint the files that make it a model."""

    def describe(folder: Path) -> None:
        policy = method.policy
        describe_model(policy.model, policy.codec.tokenizer, folder / ABOUT, policy.origin)
        method.learner.export(folder)

    return describe


def export(loop: Loop, has_failed: bool = False) -> None:
    """Write the trained model, and any adapter, into the run's folder."""
    run, policy, learner = loop.run, loop.method.policy, loop.method.learner
    loop.has_exported, is_first = True, loop.context.processes.is_first
    head = learner.heads if isinstance(learner.heads, ScoreHead) else None
    if is_first:
        learner.export(run.folder)
    if is_first or policy.shards:  # all must take part in gathering each layer
        if policy.model is not policy.network:
            with _published(run.folder / "adapter", is_first) as folder:
                save_adapter(policy.model, run.tokenizer, folder, policy.origin, head)
        precision = loop.settings.run.save_precision or "fp32"
        is_merged = saves_merged(loop.settings, policy.network, run.folder)
        with _published(run.folder / "model", is_first) as folder:
            if is_merged:
                save_model(policy.model, run.tokenizer, folder, policy.origin, precision, head)
            else:  # which transformers loads onto its base
                save_adapter(policy.model, run.tokenizer, folder, policy.origin, head)
    if is_first:
        loop.folder.note_model(run.step)
        run.model = _left_to_caller(loop, has_failed)
        if head and not hasattr(run.model, "peft_config"):
            run.model = classifier_of(run.model, head, run.tokenizer)
    loop.context.processes.wait()


@contextmanager
def _published(target: Path, writes: bool) -> Iterator[Path | None]:
    if not writes:
        yield None
        return
    with atomic.building(target) as built:
        yield built
        publish(target)


def _left_to_caller(loop: Loop, has_failed: bool) -> Any:
    """Return the model that the run leaves in memory."""
    policy, settings = loop.method.policy, loop.settings
    if policy.shards:
        # Mapped from its files it takes no memory, but experts would be stacked in memory.
        has_experts = any(name.endswith(".experts") for name, _ in policy.model.named_modules())
        if has_experts or not (loop.run.folder / "model" / "config.json").exists():
            return policy.model
        return open_model(str(loop.run.folder / "model"), as_stored=True).model
    model, is_live = policy.origin.live or policy.model, not isinstance(settings.policy.model, str)
    if policy.origin.live:  # what trained has moved to the device, and the rest has not
        nn.Module.to(model, next(x.device for x in model.parameters() if not x.requires_grad))
    # An adapter that the user brought stays theirs, and a run that has failed changes no live
    # model. One that we added is merged, unless the base is quantised or is ours and compact.
    is_compact = any(map(is_foreign, model.parameters())) or held_precision(model) != "fp32"
    if not settings.lora.lora_rank or (has_failed and is_live) or is_compact:
        return model
    return merged_in_place(model)


@contextmanager
def _saving(loop: Loop, interrupts: Interrupts) -> Iterator[None]:
    """Save the last finished step if the body raises, and then raise that again."""
    process = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() != process:  # a child that users' code has forked
            raise
        cause, step = _cause(error, interrupts), loop.snapshot.step
        try:
            outcome = _save(loop, _stop_together(loop, error, cause))
        except Exception as failure:
            outcome = f"Step {step} could not be saved: {describe(failure)}."
        if step:
            named = "the error below" if _is_ours(error) else cause
            log.warning("The run was stopped by %s. %s", named, outcome)
        if isinstance(error, SystemExit) and not error.code and error is not loop.callback_error:
            raise RunError(f"Code that the run called tried to exit: {describe(error)}.") from error
        raise


def _cause(error: BaseException, interrupts: Interrupts) -> str:
    if interrupts.signal and not isinstance(error, Exception):
        return signal.Signals(interrupts.signal).name
    return str(error).rstrip(".") if _is_ours(error) else describe(error)


def _is_ours(error: BaseException) -> bool:
    return isinstance(error, UsageError | RunError)


def _stop_together(loop: Loop, error: BaseException, cause: str) -> bool:
    """Stop the other processes too. Returns whether all can now save the same step."""
    processes, snapshot = loop.context.processes, loop.snapshot
    is_between_passes = (
        _is_ours(error) or error is loop.callback_error or not isinstance(error, Exception)
    )
    if loop.settings.planning.shard and not is_between_passes:
        return False  # the others are waiting for weights, and would not hear
    try:
        if not isinstance(error, OtherProcessFailed):
            processes.announce_failure(cause)
        places = processes.gather([(snapshot.step, snapshot.is_recoverable)])
    except RuntimeError:  # one of them is dead
        return False
    return len(set(places)) == 1


def _save(loop: Loop, together: bool) -> str:
    """Roll back to the last finished step and save it; return the outcome as a sentence."""
    snapshot, step = loop.snapshot, loop.snapshot.step
    if not together:
        if loop.settings.planning.shard or not loop.context.processes.is_first:
            return _unsaved_message(loop, "the processes could not save it together")
        loop.checkpoints = replace(loop.checkpoints, processes=ProcessGroup())
    if not snapshot.is_recoverable:
        return _unsaved_message(loop, f"step {step + 1} had already changed the weights")
    snapshot.roll_back()
    loop.run.step = step
    loop.save()
    loop.log_unevaluated()
    if together and loop.updates and step == loop.settings.run.steps and not loop.has_exported:
        export(loop, has_failed=True)
        return f"All {step} steps are saved, and so is the model."
    return f"Step {step} is saved: continue with --resume."


def _unsaved_message(loop: Loop, reason: str) -> str:
    step = loop.snapshot.step
    if loop.saved_step == step:
        return f"Step {step} is saved: continue with --resume."
    if not loop.saved_step:
        return f"Step {step} is not saved, as {reason}. --resume starts again from the beginning."
    return f"Step {step} is not saved, as {reason}. --resume continues after {loop.saved_step}."


def _after_full_disk(loop: Loop) -> str:
    """Say what the run's folder holds, and how to go on from there."""
    step, model = max(saved_steps(loop.run.folder).values(), default=0), loop.run.folder / "model"
    if step:
        return f"Step {step} is saved: free some space, then continue with --resume."
    if model.exists():
        return f"The trained model is in {model}."
    return "No step is saved. Free some space, then start again with --resume or another --out."
