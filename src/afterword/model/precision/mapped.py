"""Give back the pages of weights that are mapped from a file, once they have been read.

transformers maps a model's files. Pages that were read stay in the process's memory for as long as
any weight of that file is in use, so a converted model would be held twice.
"""

import ctypes
import mmap
import platform
import tempfile
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from afterword.distributed.group import ProcessGroup
from afterword.errors import UsageError

_MAPS = Path("/proc/self/maps")  # Linux only; elsewhere nothing is marked
_MARK = "afterword_mapped"
_ALIAS = "afterword_alias"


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


def move_to_disk(weight: Tensor, processes: ProcessGroup) -> None:
    """Map a weight from a nameless temporary file, unless it lies in a file already.

    All processes must call this with the same values. Those on one machine share the file.
    """
    mark([weight])
    if _is_mapped(weight) or not _MAPS.exists():
        return
    name = processes.gather([uuid.uuid4().hex])[0]
    file = Path(tempfile.gettempdir(), f"afterword-{platform.node()}-{name}")
    try:
        with suppress(FileExistsError):
            file.touch(0o600, exist_ok=False)  # whoever makes it writes it
            file.write_bytes(weight.detach().contiguous().view(torch.uint8).numpy().data)
        processes.wait()
        values = torch.from_file(str(file), size=weight.numel(), dtype=weight.dtype)
        weight.data = values.view(weight.shape)
        processes.wait()
    except OSError as error:
        raise UsageError(
            f"Cannot keep weights in {file.parent} while they load: {error.strerror}. "
            "Set TMPDIR to a local folder with room for the model."
        ) from None
    finally:
        file.unlink(missing_ok=True)


def alias(weight: Tensor) -> nn.Parameter:
    """Return a frozen parameter on the same memory, which can be converted on its own."""
    result = nn.Parameter(weight.detach(), requires_grad=False)
    vars(result)[_ALIAS] = result.data_ptr()
    if _is_mapped(weight):
        vars(result)[_MARK] = result.data_ptr(), result._version
    return result


def is_alias(weight: Tensor) -> bool:
    """Whether `alias` made it, and it still lies in the other weight's memory."""
    return _ALIAS in vars(weight) and vars(weight)[_ALIAS] == weight.data_ptr()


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
