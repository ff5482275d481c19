"""Find the files behind a model's name, when that is a run or one of its checkpoints."""

import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Size, Tensor

from afterword._support.processes import Processes
from afterword.errors import UsageError
from afterword.runs.checkpoint_files import StoredTensors
from afterword.runs.checkpoints import ABOUT, damaged, read_state
from afterword.runs.folder import RunFolder, saved_steps
from afterword.settings.config_file import read_config, refuse_placeholders, relocated
from afterword.settings.model import FrozenPrecision

log = logging.getLogger(__name__)

ORIGIN_FILE = "origin.json"
_POLICY = "policy.model."


def is_checkpoint(name: object) -> bool:
    folder = Path(name).expanduser() if isinstance(name, str | Path) else None
    return bool(folder and any(folder.glob("shard-*-model-*.safetensors")))


def model_folder(name: str) -> str:
    """Return the folder that holds the named model, or the name itself if it is not on disk."""
    folder = Path(name).expanduser()
    if (folder / "model").is_dir():
        return str(folder / "model")
    if (folder / "config.toml").exists() and not (folder / "config.json").exists():
        newest = next(reversed(saved_steps(folder)), None)
        other = f", or give its checkpoint {newest}" if newest else ""
        raise UsageError(
            f"The run in {name} has no model yet. Finish it with train --resume{other}."
        )
    if folder.parent.name == "checkpoints" and not folder.exists():
        names = ", ".join(path.name for path in saved_steps(folder.parent.parent)) or "none"
        raise UsageError(f"There is no checkpoint {name}. That run has: {names}.")
    return str(folder) if folder.exists() else name


def tokenizer_folder(name: str) -> str:
    """Return where the tokenizer of the named model is."""
    if not is_checkpoint(name := model_folder(name)):
        return name
    stored = StoredCheckpoint(Path(name))
    if stored.files:
        return str(stored.files)
    return tokenizer_folder(stored.named("tokenizer") or stored.base())


def run_of(name: str) -> tuple[Path, int | None] | None:
    """Return the run that a model's name leads into, and the step of those weights."""
    folder = Path(model_folder(name)).resolve()
    if is_checkpoint(folder):
        run = folder.parent.parent
        return (run, saved_steps(run).get(folder)) if RunFolder(run).holds_run() else None
    parent = RunFolder(folder.parent)
    is_export = folder.name in ("model", "adapter") and parent.holds_run()
    return (parent.path, parent.model_step()) if is_export else None


def run_config(run: Path) -> dict[str, Any]:
    """Read a run's settings, with its paths followed if it has moved; none if it is no run."""
    if not RunFolder(run).holds_run():
        return {}
    return relocated(read_config(run / "config.toml"), run).values


def warn_if_stale(name: str) -> None:
    folder = Path(model_folder(name))
    run = RunFolder(folder.parent)
    exported = run.model_step() if folder.name in ("model", "adapter") else None
    if exported is not None and (reached := run.last_step()) > exported:
        log.warning(
            "%s is older than its run: it is from step %d, and the run went on to step %d. For the "
            "newer weights, finish the run with train --resume.",
            folder,
            exported,
            reached,
        )


class StoredCheckpoint:
    """A checkpoint, read as a model. What an older one does not say of itself, its run does."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.about, self.run = self.path / ABOUT, self.path.parent.parent
        # Where its tokenizer and generation config are.
        self.files = next((x for x in (self.about, self.run / "model") if x.is_dir()), None)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return run_config(self.run)

    @cached_property
    def weight_names(self) -> set[str]:
        """The names, in the model, of the weights that were trained."""
        return {x.removeprefix(_POLICY) for x in self._tensors.names if x.startswith(_POLICY)}

    @property
    def has_adapter(self) -> bool:
        return any(name.startswith("base_model.") for name in self.weight_names)

    @property
    def frozen_precision(self) -> FrozenPrecision:
        return self._origin.get("frozen_precision", "fp32")

    def verified_state(self) -> dict[str, Any]:
        return read_state(self.path, Processes())

    def weight(self, name: str, shape: Size) -> Tensor:
        try:
            return self._tensors.read(_POLICY + name, shape)
        except ValueError as error:
            raise damaged(self.path, error) from None

    def head(self, name: str) -> Tensor | None:
        name = f"heads.{name}"
        return self._tensors.read(name) if name in self._tensors.names else None

    def named(self, setting: str) -> str | None:
        """Return a setting of the run, unless it was not given or was a Python object."""
        try:
            refuse_placeholders({setting: self.settings.get(setting)})
        except UsageError:
            return None
        return self.settings.get(setting)

    def base(self) -> str:
        """Name a model that has the weights which the run did not train."""
        names = [x for x in (self.named("model"), self._origin.get("base")) if x]
        if not self.has_adapter and (self.run / "model").is_dir():
            names.append(str(self.run / "model"))
        for name in names:
            if not Path(name).is_absolute() or Path(name).exists():
                return name
        raise UsageError(
            f"{self.path} holds only the weights that trained, and needs its base model. "
            + (f"Restore {names[0]}." if names else "That had no name: save it before you train.")
        )

    def warn_if_incomplete(self) -> None:
        if not self.about.exists() and self.settings.get("algorithm") in ("ilql", "memory"):
            log.warning(
                "%s is from an earlier release, so it is the language model alone, without the "
                "run's Q heads or memory. For those, give the run's folder.",
                self.path,
            )

    @cached_property
    def _origin(self) -> dict[str, Any]:
        file = self.about / ORIGIN_FILE
        return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}

    @cached_property
    def _tensors(self) -> StoredTensors:
        try:
            return StoredTensors(self.path)
        except ValueError as error:
            raise damaged(self.path, error) from None
