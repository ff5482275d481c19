"""Compile a folder's C++ once for each machine, and load it."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import torch

log = logging.getLogger(__name__)


def compiler() -> str:
    return os.environ.get("CXX", "c++")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "afterword")


def load(name: str, folder: Path, flags: list[str]) -> ctypes.CDLL | None:
    """None where it cannot be built: the caller must do as well without."""
    files = sorted(folder.glob("*.cpp"))
    sources = [path.read_text() for path in (*files, *sorted(folder.glob("*.h")))]
    identity = compiler(), flags, sources, platform.platform(), torch.__version__
    path = cache_folder() / f"{name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.so"
    try:
        if not path.exists():
            began = time.monotonic()
            _compile([*shlex.split(compiler()), *map(str, files), *flags], path)
            seconds = time.monotonic() - began
            log.info("Compiled the CPU %s in %.1f s, into %s.", name, seconds, path.parent)
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError):
        log.debug("The CPU %s could not be built.", name, exc_info=True)
        return None


def _compile(command: list[str], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        subprocess.run([*command, "-shared", "-fPIC", "-o", built], check=True, capture_output=True)
        built.replace(path)  # other processes may be building it too
