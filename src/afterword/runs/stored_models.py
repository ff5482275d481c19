"""Resolve a model's name: a Hub name, a folder, a run, a checkpoint, an adapter or an export."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from afterword._support.json_types import JsonObject
from afterword.errors import UsageError
from afterword.runs.checkpoints import ABOUT
from afterword.runs.folder import RunFolder, saved_steps
from afterword.runs.model_files import ModelFiles
from afterword.runs.stored_checkpoint import StoredCheckpoint, is_checkpoint
from afterword.settings.config_file import read_config, refuse_placeholders, relocated
from afterword.settings.data import PROMPTING
from afterword.settings.model import FrozenPrecision

log = logging.getLogger(__name__)

# What we record of a model beside transformers' files. A checkpoint has it as ORIGIN_FILE.
RECORD_FILE = "afterword.json"
ORIGIN_FILE = "origin.json"


@dataclass(frozen=True)
class StoredModel:
    """All that a model's name stands for. What its files do not record, its run's config does."""

    name: str  # as the user gave it
    files: ModelFiles  # which hold its weights
    side_files: ModelFiles  # which hold any Q heads or memory
    run: Path | None = None  # that it lies in
    merged: "StoredModel | None" = None  # the run's model/, where `files` are the run's adapter/

    @cached_property
    def checkpoint(self) -> StoredCheckpoint | None:
        folder = Path(self.files.name)
        return StoredCheckpoint(folder) if self.files.is_local and is_checkpoint(folder) else None

    @cached_property
    def adapter_config(self) -> JsonObject:
        """peft's description, if the files are a saved adapter."""
        return self.files.read_json("adapter_config.json")

    @property
    def has_adapter(self) -> bool:
        return self.checkpoint.has_adapter if self.checkpoint else bool(self.adapter_config)

    @cached_property
    def record(self) -> JsonObject:
        return self.files.read_json(f"{ABOUT}/{ORIGIN_FILE}" if self.checkpoint else RECORD_FILE)

    @cached_property
    def settings(self) -> JsonObject:
        """Its run's settings, with their paths followed if the run has moved."""
        if self.run is None:
            return {}
        return relocated(read_config(self.run / "config.toml"), self.run).values

    @property
    def is_ours(self) -> bool:
        """Whether a run is known to have made it."""
        return bool(self.run or self.record)

    @property
    def step(self) -> int | None:
        """The step of its run that the weights are from, if that is known."""
        if self.run is None:
            return None
        if self.checkpoint:
            return saved_steps(self.run).get(self.checkpoint.path)
        return RunFolder(self.run).model_step()

    @property
    def frozen_precision(self) -> FrozenPrecision:
        """The precision in which its frozen weights were held in training."""
        return (self.settings | self.record).get("frozen_precision", "fp32")

    @cached_property
    def base_checksum(self) -> int | None:
        """The checksum of the frozen weights that its adapter was trained on, if it is known."""
        if "checksum" in self.record or self.run is None:
            return self.record.get("checksum")
        for checkpoint in saved_steps(self.run):
            state = ModelFiles(str(checkpoint)).read_json("state.json")
            return state.get("model", {}).get("frozen weights")
        return None

    @property
    def prompting(self) -> JsonObject | None:
        """The settings with which its run made prompts; None if no run is known."""
        if not self.is_ours:
            return None
        stored = self.record.get("prompting", self.settings)
        if "prompting" not in self.record and stored.get("system_prompt") and "chat" in stored:
            stored = stored | {"chat": True}  # or the system prompt would have been refused
        return {name: stored[name] for name in PROMPTING if stored.get(name)}

    @property
    def companions(self) -> ModelFiles | None:
        """The files with its generation config and tokenizer. An early checkpoint may have none."""
        if self.checkpoint is None:
            return self.files
        folders = [self.checkpoint.about, *([self.run / "model"] if self.run else [])]
        return next((ModelFiles(str(folder)) for folder in folders if folder.is_dir()), None)

    def tokenizer_files(self) -> ModelFiles:
        """Find its tokenizer, which for an adapter or an early checkpoint may be its base's."""
        files = self.companions
        if files and (not self.adapter_config or files.find("tokenizer_config.json")):
            return files
        name = self._named("tokenizer")
        return (resolve(name) if name else self.base()).tokenizer_files()

    def flat(self) -> "StoredModel":
        """Return the run's merged model if it is float32, and so has lost nothing; else this."""
        merged = self.merged
        is_exact = merged and merged.files.read_json("config.json").get("dtype") == "float32"
        return merged if merged and is_exact else self

    def base(self) -> "StoredModel":
        """Find the model with the weights that this adapter or checkpoint does not hold."""
        recorded = self.adapter_config.get("base_model_name_or_path") or self.record.get("base")
        named = self._named("model")
        # A checkpoint with no record of its prompts is from a release that recorded its base badly.
        trusts_record = not self.checkpoint or "prompting" in self.record or not named
        if recorded and trusts_record and _may_exist(recorded):
            return resolve(recorded, (self.adapter_config or self.record).get("revision"))
        if named and _may_exist(named):
            start = self.starting_model(named)
            return start.base() if self.record.get("continues") else start
        if recorded and _may_exist(recorded):
            return resolve(recorded)
        if self.run and not self.has_adapter and (self.run / "model").is_dir():
            return resolve(str(self.run / "model"))
        missing = recorded or named
        raise UsageError(
            f"{self.files.name} holds only the weights that trained, and needs its base model. "
            + (f"Restore {missing}." if missing else "That had no name: save it before you train.")
        )

    def starting_model(self, name: str) -> "StoredModel":
        """Resolve the `model` of this one's run as it stood when that run began.

        Since then a Hub name may have gained commits, and a run may have gained steps.
        """
        begun = self.record.get("continues") or self.record.get("base") or "model"
        folder, part = Path(name).expanduser(), Path(begun).name
        if _is_run(folder):
            inside = folder / "checkpoints" / part if part.startswith("step-") else folder / part
            return replace(resolve(str(inside if inside.is_dir() else folder)), name=name)
        return resolve(
            name, self.record.get("revision") if name == self.record.get("base") else None
        )

    def warn_if_unfinished(self) -> None:
        """Say which weights these are, if the run has gone on since it saved its model."""
        if self.run is None:
            return
        run = RunFolder(self.run)
        is_named_run = Path(self.name).expanduser().resolve() == self.run
        exported = run.model_step()
        if (is_named_run or not self.checkpoint) and exported and run.last_step() > exported:
            log.warning(
                "The model that %s saved is from step %d, and the run went on to step %d without "
                "finishing. This uses step %d. Finish the run with train --resume.",
                *(self.run, exported, run.last_step(), self.step),
            )

    def _named(self, setting: str) -> str | None:
        """Return a setting of the run, unless it was not given or was a Python object."""
        try:
            refuse_placeholders({setting: self.settings.get(setting)})
        except UsageError:
            return None
        return self.settings.get(setting)


def resolve(name: str, revision: str | None = None) -> StoredModel:
    """Find what a model's name stands for. `revision` applies if that is on the Hub."""
    given = Path(name).expanduser()
    if not given.exists():
        if given.parent.name == "checkpoints":
            names = ", ".join(path.name for path in saved_steps(given.parent.parent)) or "none"
            raise UsageError(f"There is no checkpoint {name}. That run has: {names}.")
        files = ModelFiles.on_hub(name, revision)
        return StoredModel(name, files, files)
    folder = given.resolve()
    if _is_run(folder):
        return _resolve_run(name, folder)
    # A run's model/ may be a link that leads out of it.
    places = (folder, given.absolute().parent.resolve() / given.name)
    runs = (_run_around(place) for place in places)
    files = ModelFiles(str(folder))
    return StoredModel(name, files, files, next(filter(None, runs), None))


def _resolve_run(name: str, run: Path) -> StoredModel:
    """Choose a run's latest weights, in the form in which they were trained."""
    steps, saved = saved_steps(run), RunFolder(run).model_step()
    newest = next(reversed(steps), None)
    if not (run / "model").is_dir():
        other = f", or give its checkpoint {newest}" if newest else ""
        raise UsageError(
            f"The run in {name} has no model yet. Finish it with train --resume{other}."
        )
    if newest and saved is not None and steps[newest] > saved:
        return replace(resolve(str(newest)), name=name)
    merged = replace(resolve(str(run / "model")), name=name, side_files=ModelFiles(str(run)))
    if not (run / "adapter").is_dir():
        return merged
    if merged.has_adapter:  # the run wrote no merged copy
        return replace(merged, files=ModelFiles(str(run / "adapter")))
    adapter = replace(merged, files=ModelFiles(str(run / "adapter")), merged=merged)
    return adapter if adapter.base_checksum else adapter.flat()  # the base may have changed


def _is_run(folder: Path) -> bool:
    is_model = (folder / "config.json").exists()
    return (folder / "model").is_dir() or ((folder / "config.toml").exists() and not is_model)


def _run_around(folder: Path) -> Path | None:
    """Return the run of which this is the model, the adapter or a checkpoint."""
    if folder.parent.name == "checkpoints":
        run = folder.parent.parent
    elif folder.name in ("model", "adapter", "best"):
        run = folder.parent
    else:
        return None
    return run if RunFolder(run).holds_run() else None


def _may_exist(name: str) -> bool:
    return not Path(name).is_absolute() or Path(name).exists()
