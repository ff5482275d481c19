"""Checkpoints: safetensors files and one JSON file, in a folder that appears only when whole."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from afterword import atomic
from afterword.errors import UsageError
from afterword.formats import VERSIONS, check_version
from afterword.processes import Processes

Files = Callable[[Path], None]


class Checkpoints:
    def __init__(self, run_folder: Path, processes: Processes) -> None:
        self.path, self.processes = run_folder / "checkpoints", processes

    def newest(self) -> Path | None:
        return max(self._all(), key=_step, default=None)

    def state(self) -> dict[str, Any] | None:
        """The newest checkpoint's JSON part."""
        if (newest := self.newest()) is None:
            return None
        try:
            state = json.loads((newest / "state.json").read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise _damaged(newest, error) from None
        check_version("checkpoint", state.get("format_version"), newest)
        return state

    def save(
        self, state: dict[str, Any], tensors: dict[str, Tensor], add_files: Files, keep: int
    ) -> None:
        """Each process writes its own shards. Old checkpoints go once the new one is safe."""
        target = self.path / f"step-{state['step']:06d}"
        if self.processes.is_first:
            atomic.clear_partials(self.path)
            atomic.partial(target).mkdir(parents=True)
        self.processes.wait()
        try:
            _write_tensors(tensors, atomic.partial(target), self.processes)
            if self.processes.is_first:
                text = json.dumps({"format_version": VERSIONS["checkpoint"], **state})
                (atomic.partial(target) / "state.json").write_text(text, encoding="utf-8")
                add_files(atomic.partial(target))
                atomic.publish(target)
                for old in sorted(self._all(), key=_step)[:-keep]:
                    atomic.discard(old)
        finally:
            if self.processes.is_first:
                atomic.clear_partials(self.path)  # a full disk gets its room back
        self.processes.wait()

    def load(self, tensors: dict[str, Tensor], read_files: Files) -> None:
        """Fill `tensors` in place, however the checkpoint was sharded."""
        import torch.distributed.checkpoint as dcp

        newest = self.newest()
        assert newest is not None
        read_files(newest)
        try:
            with warnings.catch_warnings(action="ignore"):
                reader = dcp.HuggingFaceStorageReader(str(newest))
                dcp.load(tensors, storage_reader=reader, no_dist=self.processes.size == 1)
        except dcp.CheckpointException as error:
            raise _damaged(newest, _cause(error)) from None

    def _all(self) -> list[Path]:
        return [path for path in self.path.glob("step-*") if path.name[5:].isdecimal()]


def _write_tensors(tensors: dict[str, Tensor], folder: Path, processes: Processes) -> None:
    import torch.distributed.checkpoint as dcp  # slow to import

    try:
        with warnings.catch_warnings(action="ignore"):
            # torch's default writer keeps its index in a pickle.
            writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
            dcp.save(tensors, storage_writer=writer, no_dist=processes.size == 1)
    except dcp.CheckpointException as error:
        raise _cause(error) from None


def _cause(error: Any) -> BaseException:
    return next(iter(error.failures.values()))[0]


def _damaged(checkpoint: Path | None, error: BaseException) -> UsageError:
    return UsageError(
        f"The checkpoint {checkpoint} is damaged or is for another model ({error}). "
        "Remove it to resume from the one before."
    )


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name[5:])
