"""Checkpoints: safetensors files and one JSON file, in a folder that appears only when whole."""

import json
import shutil
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from afterword._support import atomic
from afterword._support.formats import VERSIONS, check_version
from afterword._support.json_types import JsonObject
from afterword.distributed.group import ProcessGroup
from afterword.errors import UsageError
from afterword.runs.checkpoint_files import StoredTensors, write_tensors
from afterword.runs.folder import saved_steps

FolderHook = Callable[[Path], None]  # writes or reads a checkpoint's other files
ABOUT = "about"  # the folder of the config, the tokenizer and the like


@dataclass
class Checkpoints:
    """The writer and reader of one run's checkpoints."""

    run_folder: Path
    processes: ProcessGroup
    describe: FolderHook | None = None  # adds what makes a checkpoint usable as a model

    @property
    def path(self) -> Path:
        return self.run_folder / "checkpoints"

    def newest(self) -> Path | None:
        return next(reversed(saved_steps(self.run_folder)), None)

    def state(self) -> JsonObject | None:
        """Read the newest checkpoint's JSON, and verify its files' checksums; None if none."""
        newest = self.newest()
        return read_state(newest, self.processes) if newest else None

    def save(
        self,
        state: JsonObject,
        tensors: dict[str, Tensor],
        add_files: FolderHook,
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
            write_tensors(tensors, built, self.processes)
            self.processes.wait()
            names = []
            if self.processes.is_first:
                add_files(built)
                if self.describe:
                    self.describe(built)
                names = [x.relative_to(built).as_posix() for x in built.rglob("*") if x.is_file()]
            checksums = _checksums(built, self.processes.gather(sorted(names)), self.processes)
            if self.processes.is_first:
                state = {"format_version": VERSIONS["checkpoint"], **state, "checksums": checksums}
                (built / "state.json").write_text(json.dumps(state), encoding="utf-8")
                for file in built.rglob("*.safetensors"):  # which are made for their owner alone
                    shutil.copymode(built / "state.json", file)
                atomic.publish(target)
                for old, step in list(saved_steps(self.run_folder).items())[:-keep]:
                    if step not in spare and _is_all_ours(old):
                        atomic.discard(old)
        finally:
            if self.processes.is_first:
                atomic.clear_partials(self.path)  # a full disk gets its room back
        self.processes.wait()

    def load(self, tensors: dict[str, Tensor], read_files: FolderHook) -> None:
        """Fill `tensors` in place from the newest checkpoint, however it was sharded."""
        newest = self.newest()
        assert newest is not None
        read_files(newest)
        try:
            StoredTensors(newest).fill(tensors, self.processes)
        except ValueError as error:
            raise damaged(newest, error) from None


def read_state(checkpoint: Path, processes: ProcessGroup) -> JsonObject:
    """Read a checkpoint's JSON, and verify its files' checksums."""
    try:
        state = json.loads((checkpoint / "state.json").read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise damaged(checkpoint, error) from None
    check_version("checkpoint", state.get("format_version"), checkpoint)
    expected = state.get("checksums", {})  # format 1 has none
    for name, checksum in _checksums(checkpoint, list(expected), processes).items():
        if checksum != expected[name]:
            raise damaged(checkpoint, f"{name} does not match its checksum")
    return state


def damaged(checkpoint: Path, error: object) -> UsageError:
    return UsageError(
        f"The checkpoint {checkpoint} is damaged or is for another model ({error}). "
        "Remove it to resume from the one before."
    )


def _checksums(folder: Path, names: list[str], processes: ProcessGroup) -> dict[str, int | None]:
    own = processes.shares(names)[processes.rank]
    return dict(processes.gather([(name, _crc32(folder / name)) for name in own]))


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
    ours: tuple[str, ...] = ("state.json", "buffer", ABOUT, "shard-*.safetensors", ".*")
    ours += ("q_heads.safetensors", "memory.safetensors")
    return all(any(map(path.match, ours)) for path in checkpoint.glob("*"))
