"""Write a model's weights as transformers reads them, and put an export in place."""

import json
import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from afterword._support import atomic

log = logging.getLogger(__name__)

FILE_BYTES = 2**30  # the most that is held at once, but for one larger tensor
_INDEX = "model.safetensors.index.json"
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", _INDEX)
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")


def write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write tensors as they come: to model.safetensors, or to several files and their index."""
    files: list[list[str]] = []
    waiting: dict[str, Tensor] = {}
    total = written = 0
    for name, tensor in tensors:
        if waiting and total - written + tensor.nbytes > FILE_BYTES:
            files.append(_write_file(waiting, folder / f".{len(files)}"))
            waiting, written = {}, total
        # A copy, since safetensors refuses tensors that share memory.
        waiting[name] = tensor.detach().clone(memory_format=torch.contiguous_format)
        total += tensor.nbytes
        del tensor  # before the next is made
    files.append(_write_file(waiting, folder / f".{len(files)}"))
    places: dict[str, str] = {}
    for index, names in enumerate(files):
        number = f"-{index + 1:05d}-of-{len(files):05d}" if len(files) > 1 else ""
        (folder / f".{index}").rename(folder / f"model{number}.safetensors")
        places |= dict.fromkeys(names, f"model{number}.safetensors")
    if len(files) > 1:
        text = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
        (folder / _INDEX).write_text(text, encoding="utf-8")


def _write_file(tensors: dict[str, Tensor], path: Path) -> list[str]:
    path.touch()
    mode = path.stat().st_mode  # by the umask, which save_file ignores
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)
    return list(tensors)


def publish(target: Path) -> None:
    """Replace an earlier export, and keep whatever the user has added to it."""
    built, ours = atomic.partial(target), [*_WEIGHTS]
    if (built / _ADAPTER[0]).exists() != (target / _ADAPTER[0]).exists():
        ours += [*_ADAPTER, "config.json"]  # an adapter replaces merged weights, or the reverse
    if target.is_symlink():
        log.warning(
            "%s was a link to %s, which is left as it is. A new folder takes the link's place.",
            target,
            target.readlink(),
        )
    elif target.is_dir():
        for old in target.iterdir():
            if os.path.lexists(built / old.name) or any(map(old.match, ours)):
                continue
            if old.is_dir() and not old.is_symlink():
                shutil.copytree(old, built / old.name, symlinks=True)
            else:
                shutil.copy2(old, built / old.name, follow_symlinks=False)
    atomic.publish(target)
