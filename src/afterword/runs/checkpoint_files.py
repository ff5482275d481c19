"""Write and read a checkpoint's tensors, a few at a time, however they are sharded.

The layout is that of torch's HuggingFaceStorageWriter, which itself holds every tensor at once.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Size, Tensor

from afterword.distributed.group import ProcessGroup

FILE_BYTES = 2**28  # the most that is copied off the device at once, but for one larger tensor
_OFFSETS = "DCP_SHARDING_INFO"


def write_tensors(tensors: dict[str, Tensor], folder: Path, processes: ProcessGroup) -> None:
    """Write this process's shards. The first process also writes what is not sharded."""
    groups: list[dict[str, tuple[Tensor, int]]] = []
    size = FILE_BYTES
    for name, tensor in tensors.items():
        if not (processes.is_first or hasattr(tensor, "to_local")):
            continue
        own, start = _own_rows(tensor, processes)
        if not groups or size + own.nbytes > FILE_BYTES:
            groups.append({})
            size = 0
        groups[-1][name] = own, start
        size += own.nbytes
    for number, group in enumerate(groups, 1):
        offsets = {
            name: {"saved_offsets": [start, *[0] * own.ndim][: own.ndim]}
            for name, (own, start) in group.items()
        }
        file = f"shard-{processes.rank + 1:05d}-model-{number:05d}-of-{len(groups):05d}.safetensors"
        safetensors.torch.save_file(
            {name: own.cpu().contiguous() for name, (own, _) in group.items()},
            folder / file,
            {"format": "pt", "DCP_VERSION": "1.0", _OFFSETS: json.dumps(offsets)},
        )


class _Piece(NamedTuple):
    start: int  # its first row
    shape: Size
    file: Path


class StoredTensors:
    """The tensors in a checkpoint's files. Whatever is wrong with them raises ValueError."""

    def __init__(self, folder: Path) -> None:
        self._pieces: dict[str, list[_Piece]] = defaultdict(list)
        self._open: tuple[Path, safetensors.safe_open] | None = None
        for path in sorted(folder.glob("shard-*.safetensors")):
            file = self._file(path)
            offsets = json.loads((file.metadata() or {}).get(_OFFSETS, "{}"))
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                start = [*offsets.get(name, {}).get("saved_offsets", ()), 0][0]
                self._pieces[name].append(
                    _Piece(start, Size(file.get_slice(name).get_shape()), path)
                )
        self.names = set(self._pieces)

    def read(self, name: str, shape: Size | None = None) -> Tensor:
        """Return a whole tensor. One that was not sharded is only mapped from its file."""
        parts = [self._file(piece.file).get_tensor(name) for piece in self._checked(name, shape)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    @torch.no_grad()
    def fill(self, tensors: dict[str, Tensor], processes: ProcessGroup) -> None:
        """Copy the stored values into `tensors`. Of a sharded one, only its own rows are read."""
        work = [(x, name) for name in tensors for x in self._checked(name, tensors[name].shape)]
        for piece, name in sorted(work, key=lambda item: item[0].file):
            (own, start), file = _own_rows(tensors[name], processes), self._file(piece.file)
            if own.ndim == 0:
                own.copy_(file.get_tensor(name))
                continue
            low, high = max(start, piece.start), min(start + len(own), piece.start + piece.shape[0])
            if low < high:
                rows = file.get_slice(name)[low - piece.start : high - piece.start]
                own[low - start : high - start].copy_(rows)

    def _checked(self, name: str, shape: Size | None) -> list[_Piece]:
        """Return a tensor's pieces in order, which must make up `shape` without a gap."""
        if name not in self.names:
            raise ValueError(f"it lacks {name}")
        pieces = sorted(self._pieces[name])
        pieces, rows = [x for x in pieces if x.shape.numel()] or pieces[:1], 0
        for piece in pieces:
            if piece.start != rows or piece.shape[1:] != pieces[0].shape[1:]:
                raise ValueError(f"a shard of {name} is missing")
            rows += sum(piece.shape[:1])
        found = [rows, *pieces[0].shape[1:]][: len(pieces[0].shape)]
        if shape is not None and found != list(shape):
            raise ValueError(f"{name} has the shape {found}, not {list(shape)}")
        return pieces

    def _file(self, path: Path) -> safetensors.safe_open:
        """Open one file at a time, as the pages that were read stay in memory while it is open."""
        if self._open is None or self._open[0] != path:
            try:
                self._open = path, safetensors.safe_open(path, "pt")
            except (safetensors.SafetensorError, OSError) as error:
                raise ValueError(f"{path.name} cannot be read: {error}") from None
        return self._open[1]


def _own_rows(tensor: Any, processes: ProcessGroup) -> tuple[Tensor, int]:
    """Return this process's part of a tensor and its first row. FSDP cuts as torch.chunk does."""
    if not hasattr(tensor, "to_local"):
        return tensor.detach(), 0
    rows = -(-len(tensor) // processes.size)
    return tensor.detach().to_local(), min(rows * processes.rank, len(tensor))
