"""Write a model's weights as transformers reads them, and put an export in place."""

import json
import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
from torch import Tensor

from afterword._support import atomic

log = logging.getLogger(__name__)

FILE_BYTES = 2**30  # a file is written once so much has gathered
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")


def write_weights(groups: Iterable[dict[str, Tensor]], folder: Path) -> None:
    """Write tensors as they come: to model.safetensors, or to several files and their index."""
    files: list[dict[str, int]] = []  # the size of each tensor in each
    held: dict[str, Tensor] = {}

    def flush() -> None:
        safetensors.torch.save_file(held, folder / f".{len(files)}", {"format": "pt"})
        files.append({name: tensor.nbytes for name, tensor in held.items()})
        held.clear()

    for group in groups:
        held |= {name: tensor.contiguous() for name, tensor in group.items()}
        if sum(tensor.nbytes for tensor in held.values()) >= FILE_BYTES:
            flush()
    if held or not files:
        flush()
    places: dict[str, str] = {}
    for index, sizes in enumerate(files):
        number = f"-{index + 1:05d}-of-{len(files):05d}" if len(files) > 1 else ""
        (folder / f".{index}").rename(folder / f"model{number}.safetensors")
        places |= dict.fromkeys(sizes, f"model{number}.safetensors")
    if len(files) > 1:
        total = sum(size for sizes in files for size in sizes.values())
        text = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
        (folder / _WEIGHTS[2]).write_text(text, encoding="utf-8")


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
