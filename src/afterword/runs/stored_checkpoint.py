"""Read a checkpoint as a model."""

from functools import cached_property
from pathlib import Path

from torch import Size, Tensor

from afterword._support.json_types import JsonObject
from afterword.distributed.group import ProcessGroup
from afterword.runs.checkpoint_files import StoredTensors
from afterword.runs.checkpoints import ABOUT, damaged, read_state

_POLICY = "policy.model."


def is_checkpoint(folder: Path) -> bool:
    return any(folder.glob("shard-*-model-*.safetensors"))


class StoredCheckpoint:
    """The trained weights in a checkpoint's files."""

    def __init__(self, path: Path) -> None:
        self.path, self.about = path, path / ABOUT

    @cached_property
    def weight_names(self) -> set[str]:
        """The names, in the model, of the weights that were trained."""
        return {x.removeprefix(_POLICY) for x in self._tensors.names if x.startswith(_POLICY)}

    @property
    def has_adapter(self) -> bool:
        return any(name.startswith("base_model.") for name in self.weight_names)

    def verified_state(self) -> JsonObject:
        return read_state(self.path, ProcessGroup())

    def weight(self, name: str, shape: Size) -> Tensor:
        try:
            return self._tensors.read(_POLICY + name, shape)
        except ValueError as error:
            raise damaged(self.path, error) from None

    def head(self, name: str) -> Tensor | None:
        name = f"heads.{name}"
        return self._tensors.read(name) if name in self._tensors.names else None

    @cached_property
    def _tensors(self) -> StoredTensors:
        try:
            return StoredTensors(self.path)
        except ValueError as error:
            raise damaged(self.path, error) from None
