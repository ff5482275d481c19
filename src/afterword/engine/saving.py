"""Save an engine's model, and what it takes to resume its optimiser."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from afterword._support import atomic
from afterword._support.formats import VERSIONS, check_version
from afterword.distributed.group import ProcessGroup
from afterword.engine.optimizer import Optimizer
from afterword.errors import UsageError, explained_failures
from afterword.model.io.saving import save_model
from afterword.model.policy import Policy
from afterword.runs.checkpoint_files import StoredTensors, write_tensors
from afterword.runs.export import publish
from afterword.settings.model import SavePrecision

_OPTIMIZER = "optimizer"  # empty if it is not saved, so that no earlier one is kept
_SAVED_BY = "engine.json"  # marks a folder that a later save may replace


class Resumable(NamedTuple):
    """An optimiser, with its engine's counters as JSON."""

    optimizer: Optimizer
    state: dict[str, object]


def save(
    policy: Policy,
    processes: ProcessGroup,
    folder: Path,
    precision: SavePrecision,
    resumable: Resumable | None,
) -> Path:
    """Write the folder, which appears only once it is whole. Every process calls this."""
    folder = folder.expanduser().resolve()
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not is_free and not (folder / _SAVED_BY).exists():
        raise UsageError(f"{folder} holds files that no engine saved. Choose a new folder.")
    processes.wait()
    with explained_failures(), atomic.building(folder) as built:
        if processes.is_first:
            if built.exists():  # left by a save that was killed
                atomic.discard(built)
            (built / _OPTIMIZER).mkdir(parents=True)
        processes.wait()
        if processes.is_first or policy.shards:  # all must take part in gathering each layer
            own = built if processes.is_first else None
            save_model(policy.model, policy.codec.tokenizer, own, policy.origin, precision)
        if resumable:
            write_tensors(resumable.optimizer.tensors(), built / _OPTIMIZER, processes)
        processes.wait()
        if processes.is_first:
            state = resumable.state | {"model": policy.identity()} if resumable else {}
            text = json.dumps({"format_version": VERSIONS["engine"], **state})
            (built / _SAVED_BY).write_text(text, encoding="utf-8")
            publish(folder)
    processes.wait()
    return folder


def restore(policy: Policy, optimizer: Optimizer, folder: Path) -> dict[str, Any]:
    """Fill the weights that train and the optimiser's state, and return the engine's counters."""
    folder = folder.expanduser()
    try:
        state = json.loads((folder / _SAVED_BY).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        state = {}
    if "model" not in state:
        raise UsageError(f"{folder} has no optimiser. Write it with save(folder, optimizer=True).")
    check_version("engine", state.get("format_version"), folder)
    cure = "Make the engine with the model and the settings that it had then."
    if state["model"] != policy.identity():
        raise UsageError(f"{folder} was saved from another tokenizer or frozen weights. {cure}")
    try:
        StoredTensors(folder / _OPTIMIZER).fill(optimizer.tensors(), optimizer.processes)
    except ValueError as error:
        raise UsageError(f"{folder} is damaged or is for another model ({error}). {cure}") from None
    optimizer.adam.zero_grad()
    return state
