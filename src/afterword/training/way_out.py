"""End a run: export the model, or on failure save the last finished step and say why."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from afterword._support.processes import OtherProcessFailed, Processes
from afterword.errors import RunError, UsageError
from afterword.runs.classifier import ScoreHead
from afterword.runs.export import export_model
from afterword.training.interrupts import Interrupts
from afterword.training.loop import Loop
from afterword.user_code.functions import describe

log = logging.getLogger(__name__)


def run_to_end(loop: Loop) -> None:
    """Train and export the model, between the callbacks' `on_start` and `on_end`."""
    with ExitStack() as endings:
        interrupts = endings.enter_context(Interrupts())
        for callback in loop.callbacks:
            callback.on_start(loop.run)
            endings.callback(callback.on_end, loop.run)
        with _saved_on_failure(loop, interrupts):
            with loop.method.policy.path.backend.training_allocator():
                loop.train(interrupts)
            _export(loop)


def _export(loop: Loop, has_failed: bool = False) -> None:
    run, settings = loop.run, loop.settings
    loop.has_exported = True
    if shards := loop.method.policy.shards:
        run.model = shards.gathered_model()
    if loop.context.processes.is_first:
        loop.method.learner.export(run.folder)
        # An adapter that the user brought stays theirs; one that we added is merged, but a run
        # that has failed does not change a live model.
        is_live = not isinstance(settings.model, str)
        keep_adapter = not settings.lora_rank or (has_failed and is_live)
        heads = loop.method.learner.heads
        head = heads if isinstance(heads, ScoreHead) else None
        run.model = export_model(run.model, run.tokenizer, run.folder, keep_adapter, head)
        loop.folder.note_model(run.step)
    loop.context.processes.wait()


@contextmanager
def _saved_on_failure(loop: Loop, interrupts: Interrupts) -> Iterator[None]:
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
    if loop.settings.shard and not is_between_passes:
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
        if loop.settings.shard or not loop.context.processes.is_first:
            return _unsaved_message(loop, "the processes could not save it together")
        loop.checkpoints = replace(loop.checkpoints, processes=Processes())
    if not snapshot.is_recoverable:
        return _unsaved_message(loop, f"step {step + 1} had already changed the weights")
    snapshot.roll_back()
    loop.run.step = step
    loop.save()
    loop.log_unevaluated()
    if together and loop.updates and step == loop.settings.steps and not loop.has_exported:
        _export(loop, has_failed=True)
        return f"All {step} steps are saved, and so is the model."
    return f"Step {step} is saved: continue with --resume."


def _unsaved_message(loop: Loop, reason: str) -> str:
    step = loop.snapshot.step
    if loop.saved_step == step:
        return f"Step {step} is saved: continue with --resume."
    return f"Step {step} is not saved, as {reason}. --resume continues after {loop.saved_step}."
