"""Compile the kernels once for each machine, and call them."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
_FLAGS = "-std=c++17 -O3 -fno-trapping-math -fno-math-errno -fopenmp -shared -fPIC"
# Not -march=native, since machines that share a home folder may differ.
_TARGETS = {"AVX512": "-march=skylake-avx512 -mprefer-vector-width=512", "AVX2": "-march=haswell"}


def serve(tensor: Tensor) -> bool:
    """Whether there are kernels for this tensor's device and type."""
    is_known = tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)
    return is_known and _library() is not None


def call(name: str, *arguments: Tensor | int | float) -> None:
    """The caller answers for shapes and types: C++ sees only addresses."""
    values: list[object] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            assert argument.is_cpu and argument.is_contiguous()
            values.append(ctypes.c_void_p(argument.data_ptr()))
        elif isinstance(argument, float):
            values.append(ctypes.c_float(argument))
        else:
            values.append(ctypes.c_int64(argument))
    getattr(_library(), name)(*values)


@cache
def _library() -> ctypes.CDLL | None:
    compiler = os.environ.get("CXX", "c++")
    target = _TARGETS.get(torch.backends.cpu.get_cpu_capability(), "")
    command = shlex.split(f"{compiler} {_FLAGS} {target}")
    sources = [path.read_text() for path in sorted(_SOURCES.glob("*.[ch]*"))]
    digest = hashlib.sha256(repr((command, sources, platform.platform())).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "afterword")
    path = folder / f"kernels-{digest[:16]}.so"
    try:
        if not path.exists():
            _compile(command, path)
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError):
        log.debug("The kernels could not be built.", exc_info=True)
        log.info(
            "Steps on a CPU would be faster with a C++ compiler that has OpenMP (CXX is %r) and a "
            "folder to build in (%s).",
            compiler,
            folder,
        )
        return None


def _compile(command: list[str], path: Path) -> None:
    began = time.monotonic()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        files = sorted(_SOURCES.glob("*.cpp"))
        subprocess.run([*command, *files, "-o", built], check=True, capture_output=True)
        built.replace(path)  # other processes may be building it too
    log.info("Compiled the CPU kernels in %.1f s, into %s.", time.monotonic() - began, path.parent)
