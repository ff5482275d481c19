"""A safetensors file that carries its format's version, and a few values as its metadata."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from afterword._support import atomic
from afterword._support.formats import VERSIONS, check_version
from afterword.errors import UsageError


def save(kind: str, path: Path, tensors: dict[str, Tensor], about: Mapping[str, object]) -> None:
    """Write tensors atomically, with the format's version and `about` as metadata."""
    metadata = {name: str(x) for name, x in {"format_version": VERSIONS[kind], **about}.items()}
    with atomic.building(path) as built:
        built.write_bytes(safetensors.torch.save(tensors, metadata))  # save_file ignores the umask
        atomic.publish(path)


def load(kind: str, path: Path, cure: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Read a file's tensors and metadata, and refuse one that is damaged or too new."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = file.metadata() or {}
        version = int(about.pop("format_version"))
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise UsageError(f"{path} is damaged, or is no {kind} file ({error}). {cure}") from None
    check_version(kind, version, path)
    return safetensors.torch.load_file(path), about
