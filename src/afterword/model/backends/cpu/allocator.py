"""Keep freed memory for the next step, which needs the same again."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from afterword.model.backends.cpu import build

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h


@contextmanager
def kept_heap() -> Iterator[None]:
    """Make glibc keep large freed blocks, or every page of the next one would fault."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, allocator = ctypes.CDLL(None), _allocator()
    if allocator:
        allocator.reuse_holes(True)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:  # to where glibc's own tuning settles, since one call turns that off
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        libc.malloc_trim(0)
        if allocator:
            allocator.reuse_holes(False)


@cache
def _allocator() -> ctypes.CDLL | None:
    root = Path(torch.__file__).parent
    flags = ["-std=c++20", "-O2", f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10"]
    return build.load("allocator", ["allocator"], flags)
