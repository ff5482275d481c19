"""Write a model's weights as transformers reads them, and put an export in place."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from afterword._support import atomic

log = logging.getLogger(__name__)

FILE_BYTES = 5 * 10**9  # a file ends with the tensor that takes it past this
_COPIED_BYTES = 2**24
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")


class _Entry(NamedTuple):
    """A tensor whose bytes wait in a temporary file."""

    dtype: torch.dtype
    shape: list[int]
    start: int
    size: int


def write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write tensors as they come: to model.safetensors, or to several files and their index."""
    files: list[dict[str, _Entry]] = []
    remaining = iter(tensors)
    while entries := _write_file(remaining, folder / f".{len(files)}"):
        files.append(entries)
    places: dict[str, str] = {}
    for index, entries in enumerate(files):
        number = f"-{index + 1:05d}-of-{len(files):05d}" if len(files) > 1 else ""
        (folder / f".{index}").rename(folder / f"model{number}.safetensors")
        places |= dict.fromkeys(entries, f"model{number}.safetensors")
    if len(files) > 1:
        total = sum(entry.size for entries in files for entry in entries.values())
        text = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
        (folder / _WEIGHTS[2]).write_text(text, encoding="utf-8")


def _write_file(tensors: Iterator[tuple[str, Tensor]], path: Path) -> dict[str, _Entry]:
    """Write the next tensors, if any are left, as one safetensors file.

    The library's writer needs them all in memory. Here they wait on disk until the header is known.
    """
    entries: dict[str, _Entry] = {}
    with tempfile.TemporaryFile(dir=path.parent) as waiting:
        for name, tensor in tensors:
            entries[name] = _Entry(tensor.dtype, list(tensor.shape), waiting.tell(), tensor.nbytes)
            flat = tensor.detach().contiguous().as_strided([tensor.numel()], [1])
            waiting.write(flat.view(torch.uint8).numpy().data)
            del tensor, flat  # before the next is made
            if waiting.tell() >= FILE_BYTES:
                break
        if not entries:
            return entries
        # The widest types go first, so that every tensor is aligned.
        entries = dict(sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize))
        with path.open("wb") as file:
            file.write(_header(entries))
            for entry in entries.values():
                waiting.seek(entry.start)
                for done in range(0, entry.size, _COPIED_BYTES):
                    file.write(waiting.read(min(_COPIED_BYTES, entry.size - done)))
    return entries


def _header(entries: dict[str, _Entry]) -> bytes:
    fields: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, entry in entries.items():
        span = [start, start := start + entry.size]
        fields[name] = {"dtype": _name_of(entry.dtype), "shape": entry.shape, "data_offsets": span}
    text = json.dumps(fields).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@cache
def _name_of(dtype: torch.dtype) -> str:
    """Ask safetensors what it calls a type."""
    saved = safetensors.torch.save({"x": torch.zeros(1, dtype=dtype)})
    return safetensors.deserialize(saved)[0][1]["dtype"]


def publish(target: Path) -> None:
    """Replace an earlier export, and keep whatever the user has added to it."""
    built = atomic.partial(target)
    if target.is_symlink():
        log.warning(
            "%s was a link to %s, which is left as it is. A new folder takes the link's place.",
            target,
            target.readlink(),
        )
    elif target.is_dir():
        for old in target.iterdir():
            if os.path.lexists(built / old.name) or any(map(old.match, _WEIGHTS)):
                continue
            if old.is_dir() and not old.is_symlink():
                shutil.copytree(old, built / old.name, symlinks=True)
            else:
                shutil.copy2(old, built / old.name, follow_symlinks=False)
    atomic.publish(target)
