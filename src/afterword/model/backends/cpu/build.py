"""Compile this folder's C++ once for each machine, and load it."""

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


def load(name: str, names: list[str], flags: list[str]) -> ctypes.CDLL | None:
    """Load a library of these sources. Return None if it cannot be built."""
    folder = Path(__file__).parent
    files = [folder / f"{each}.cpp" for each in names]
    sources = [path.read_text() for path in (*files, *sorted(folder.glob("*.h")))]
    identity = compiler(), flags, sources, platform.platform(), torch.__version__
    stem = f"{name}-{_digest(repr(identity).encode())}"
    try:
        # Loading a library that was cut off kills the process, so its name has its checksum.
        cached = cache_folder().glob(f"{stem}-*.so")
        path = next((x for x in cached if x.stem.endswith(_digest(x.read_bytes()))), None)
        if path is None:
            began = time.monotonic()
            path = _compile([*shlex.split(compiler()), *map(str, files), *flags], stem)
            seconds = time.monotonic() - began
            log.info("Compiled the CPU %s in %.1f s, into %s.", name, seconds, path.parent)
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError):
        log.debug("The CPU %s could not be built.", name, exc_info=True)
        return None


def _compile(command: list[str], stem: str) -> Path:
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, f"{stem}.so")
        subprocess.run([*command, "-shared", "-fPIC", "-o", built], check=True, capture_output=True)
        # Renamed into place, since other processes may be building it too.
        return built.replace(folder / f"{stem}-{_digest(built.read_bytes())}.so")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
