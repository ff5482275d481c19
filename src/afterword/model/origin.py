"""What is known of a model at loading, and is needed again to resume it or to save it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from afterword.model.border import Network
from afterword.runs.classifier import ScoreHead
from afterword.settings.model import FrozenPrecision


@dataclass(frozen=True)
class Origin:
    precision: FrozenPrecision = "fp32"  # of the frozen weights
    checksum: int = 0  # of the frozen weights
    name: str = ""  # by which the model can be opened again, if it has one
    revision: str | None = None  # the commit, if that name is on the Hub
    continues: str | None = None  # the earlier adapter that the one in training began as
    prompting: dict[str, Any] | None = None  # the settings of prompts that go with the model
    head: ScoreHead | None = None  # if it came as a reward model
    processor_files: dict[str, bytes] = field(default_factory=dict)
    processor_options: dict[str, Any] = field(default_factory=dict)
    trains_tower: bool = False
    live: Network | None = None  # the caller's model, if the policy runs a twin of it

    def __deepcopy__(self, _: object) -> "Origin":
        return self

    def record(self) -> dict[str, Any]:
        """Return what is saved with an adapter or a checkpoint, to open it as it was trained."""
        return {
            "base": self.name,
            "revision": self.revision,
            "frozen_precision": self.precision,
            "checksum": self.checksum,
            "continues": self.continues,
            "prompting": self.prompting or {},
        }

    def write_processor_files(self, folder: Path) -> None:
        for name, content in self.processor_files.items():
            # An older home of the chat template, which must not hide the one that was trained.
            if name != "chat_template.json" or not (folder / "chat_template.jinja").exists():
                (folder / name).write_bytes(content)
