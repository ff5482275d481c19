"""The errors whose message is written for the user."""

import difflib
import errno
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

# torch has an error class only for its GPU allocator. This is how its other messages begin.
_FAILED_ALLOCATION = re.compile(
    r"(\[enforce fail .*DefaultCPUAllocator: )?(can't allocate|not enough) memory"
    r"|(CUDA error:|CUDA driver error:|Triton Error \[CUDA\]:|MPS backend) out of memory"
    r"|CUDA error: CUBLAS_STATUS_ALLOC_FAILED"
    r"|unable to mmap .*Cannot allocate memory"
    r"|std::bad_alloc"
)


class UsageError(ValueError):
    """A mistake in a setting, file or function. The message names the cause and the cure."""


class RunError(RuntimeError):
    """A run that started well and cannot go on. Its last checkpoint is whole."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Suggest the nearest known name, or else list them all, to end an error message."""
    known = list(known)
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(known)}."


def is_out_of_memory(error: BaseException) -> bool:
    """Check whether this process ran out of memory. An error that only quotes one is not that."""
    kind = type(error)
    is_torchs = kind.__module__.partition(".")[0] == "torch"
    if isinstance(error, MemoryError) or (is_torchs and kind.__name__ == "OutOfMemoryError"):
        return True
    if kind is RuntimeError or is_torchs:
        return bool(_FAILED_ALLOCATION.match(str(error)))
    return _error_number(error) == errno.ENOMEM


def is_disk_full(error: BaseException) -> bool:
    """Check whether the system refused a write for lack of room."""
    return _error_number(error) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _error_number(error: BaseException) -> int | None:
    if isinstance(error, OSError):
        return error.errno
    # safetensors and tokenizers are written in Rust, and pass the number on only as text.
    is_rusts = type(error) is Exception or type(error).__name__ == "SafetensorError"
    match = re.search(r"\(os error (\d+)\)( at path .*)?$", str(error)) if is_rusts else None
    return int(match[1]) if match else None


@contextmanager
def explained_failures(
    memory_cure: str = "Give a lower max_batch_tokens or kv_cache_gb, or use a smaller model.",
    next_step: Callable[[], str] = lambda: "Free some space, then run it again.",
) -> Iterator[None]:
    """Turn running out of memory or disk into a RunError that says what to do.

    `next_step` is asked once the disk is full, so that it can tell what was saved.
    """
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError(f"Out of memory. {memory_cure}") from error
        if is_disk_full(error):
            limit = "" if _error_number(error) == errno.ENOSPC else ", or a limit on it is reached"
            raise RunError(f"The disk is full{limit} ({error}). {next_step()}") from error
        raise
