"""Checkpoints: safetensors files and one JSON file, in a folder that appears only when whole."""

import json
import warnings
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from afterword._support import atomic
from afterword._support.formats import VERSIONS, check_version
from afterword._support.processes import Processes
from afterword.errors import UsageError
from afterword.runs.folder import saved_steps

Files = Callable[[Path], None]


@dataclass
class Checkpoints:
    """The writer and reader of one run's checkpoints."""

    run_folder: Path
    processes: Processes
    describe: Files | None = None  # adds what makes a checkpoint usable as a model

    @property
    def path(self) -> Path:
        return self.run_folder / "checkpoints"

    def newest(self) -> Path | None:
        return next(reversed(saved_steps(self.run_folder)), None)

    def state(self) -> dict[str, Any] | None:
        """Read the newest checkpoint's JSON, and verify its files' checksums; None if none."""
        if (newest := self.newest()) is None:
            return None
        try:
            state = json.loads((newest / "state.json").read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise _damaged(newest, error) from None
        check_version("checkpoint", state.get("format_version"), newest)
        expected = state.get("checksums", {})  # format 1 has none
        for name, checksum in self._checksums(newest, list(expected)).items():
            if checksum != expected[name]:
                raise _damaged(newest, f"{name} does not match its checksum")
        return state

    def save(
        self,
        state: dict[str, Any],
        tensors: dict[str, Tensor],
        add_files: Files,
        keep: int,
        spare: Collection[int] = (),
    ) -> None:
        """Write a checkpoint atomically, and delete all but the newest `keep` and `spare` steps.

        Each process writes its own shards. Old checkpoints go once the new one is safe.
        """
        target = self.path / f"step-{state['step']:06d}"
        built = atomic.partial(target)
        if self.processes.is_first:
            atomic.clear_partials(self.path)
            built.mkdir(parents=True)
        self.processes.wait()
        try:
            _write_tensors(tensors, built, self.processes)
            names = []
            if self.processes.is_first:
                add_files(built)
                if self.describe:
                    self.describe(built)
                names = [x.relative_to(built).as_posix() for x in built.rglob("*") if x.is_file()]
            checksums = self._checksums(built, self.processes.gather(sorted(names)))
            if self.processes.is_first:
                state = {"format_version": VERSIONS["checkpoint"], **state, "checksums": checksums}
                (built / "state.json").write_text(json.dumps(state), encoding="utf-8")
                atomic.publish(target)
                for old, step in list(saved_steps(self.run_folder).items())[:-keep]:
                    if step not in spare and _is_all_ours(old):
                        atomic.discard(old)
        finally:
            if self.processes.is_first:
                atomic.clear_partials(self.path)  # a full disk gets its room back
        self.processes.wait()

    def load(self, tensors: dict[str, Tensor], read_files: Files) -> None:
        """Fill `tensors` in place from the newest checkpoint, however it was sharded."""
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

    def _checksums(self, folder: Path, names: list[str]) -> dict[str, int | None]:
        own = self.processes.shares(names)[self.processes.rank]
        return dict(self.processes.gather([(name, _crc32(folder / name)) for name in own]))


def _crc32(path: Path) -> int | None:
    if not path.is_file():
        return None
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _is_all_ours(checkpoint: Path) -> bool:
    """Check that a checkpoint holds no user's files, which would keep it from being deleted."""
    ours = ("state.json", "buffer", "shard-*.safetensors", ".*")
    return all(any(map(path.match, ours)) for path in checkpoint.glob("*"))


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


def _damaged(checkpoint: Path | None, error: object) -> UsageError:
    return UsageError(
        f"The checkpoint {checkpoint} is damaged or is for another model ({error}). "
        "Remove it to resume from the one before."
    )
