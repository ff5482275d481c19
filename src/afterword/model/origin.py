"""What is known of a model at loading, and is needed again to resume it or to save it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from afterword.settings.model import FrozenPrecision


@dataclass(frozen=True)
class Origin:
    precision: FrozenPrecision = "fp32"  # of the frozen weights
    checksum: int = 0  # of the frozen weights
    name: str = ""  # by which the model can be opened again, if it has one
    start: dict[str, Tensor] = field(default_factory=dict)  # samples of the weights that train
    processor_files: dict[str, bytes] = field(default_factory=dict)
    live: Any = None  # the caller's model, if the policy runs a twin of it

    def __deepcopy__(self, _: Any) -> "Origin":
        return self

    def write_processor_files(self, folder: Path) -> None:
        for name, content in self.processor_files.items():
            # An older home of the chat template, which must not hide the one that was trained.
            if name != "chat_template.json" or not (folder / "chat_template.jinja").exists():
                (folder / name).write_bytes(content)
