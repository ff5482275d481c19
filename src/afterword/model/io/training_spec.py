"""What loading must know of the training that a model is opened for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afterword.runs.folder import saved_steps
from afterword.runs.stored_models import StoredModel, resolve

Lora = dict[str, Any] | None  # arguments of peft's LoraConfig


@dataclass(frozen=True)
class TrainingSpec:
    """How a model will be trained. One that is opened without this is all frozen."""

    lora: Lora = None
    shard: bool = False
    resumes: Path | None = None  # the folder of the run that goes on
    is_reward_model: bool = False
    trains_tower: bool = False

    @property
    def checkpoint(self) -> StoredModel | None:
        """The checkpoint that training resumes from, if there is one."""
        newest = next(reversed(saved_steps(self.resumes)), None) if self.resumes else None
        return resolve(str(newest)) if newest else None


def resolve_start(name: str, training: TrainingSpec | None) -> StoredModel:
    """Resolve a model's name. For a resumed run, that is the model which it began with."""
    begun = training.checkpoint if training else None
    return begun.starting_model(name) if begun else resolve(name)
