"""The errors whose message is written for the user."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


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


def is_out_of_memory(error: Exception) -> bool:
    signs = "out of memory", "allocate memory", "status_alloc_failed"  # the last is cuBLAS's
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


@contextmanager
def explained_failures() -> Iterator[None]:
    """Turn running out of memory or disk into a RunError that says what to do."""
    try:
        yield
    except Exception as error:
        text = str(error).lower()
        if isinstance(error, UsageError | RunError):
            raise
        if is_out_of_memory(error):
            raise RunError(
                "Out of memory. Continue with --resume and a lower max_batch_tokens or "
                "kv_cache_gb, or with --activation-checkpointing: none changes the result. Or "
                "start again with --lora-rank."
            ) from error
        if any(cause in text for cause in ("no space left", "quota exceeded", "file too large")):
            raise RunError(
                "The disk is full. The last checkpoint is whole: free some space, then continue "
                "with --resume."
            ) from error
        raise
