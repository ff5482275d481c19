"""Give back the pages of weights that are mapped from a file, once they have been read.

transformers maps a model's files. Pages that were read stay in the process's memory for as long as
any weight of that file is in use, so a converted model would be held twice.
"""

import ctypes
import mmap
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor, nn

_MAPS = Path("/proc/self/maps")  # Linux only; elsewhere nothing is marked
_MARK = "afterword_mapped"


def mark(weights: Iterable[Tensor]) -> None:
    """Note which of these weights, just loaded and not yet changed, lie in a file."""
    lines = _MAPS.read_text(errors="replace").splitlines() if _MAPS.exists() else []
    spans = [
        [int(address, 16) for address in span.split("-")]
        for span, _, _, _, inode, *_ in map(str.split, lines)
        if inode != "0"
    ]
    for weight in weights:
        if type(weight) is nn.Parameter and weight.is_cpu and weight.is_contiguous():
            start = weight.data_ptr()
            if any(low <= start <= high - weight.nbytes for low, high in spans):
                vars(weight)[_MARK] = start, weight._version


def alias(weight: Tensor) -> nn.Parameter:
    """Return a frozen parameter on the same memory, which can be converted on its own."""
    result = nn.Parameter(weight.detach(), requires_grad=False)
    if _is_mapped(weight):
        vars(result)[_MARK] = result.data_ptr(), result._version
    return result


def release(weight: Tensor) -> None:
    """Drop a marked weight's pages. Its next use reads them from the file again."""
    if _is_mapped(weight):
        start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        span = ctypes.c_void_p(start), ctypes.c_size_t(max(size, 0))
        ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)


def _is_mapped(weight: Tensor) -> bool:
    """Whether it is still as the file has it. A changed page would lose its change."""
    return _MARK in vars(weight) and vars(weight)[_MARK] == (weight.data_ptr(), weight._version)
