"""Write files and folders atomically: a crash leaves the old one, or the whole new one."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from afterword.errors import UsageError

# What a killed writer can leave in a run or a store. Other programs' files end in .partial too.
_OUR_PARTIAL = re.compile(
    r"\.(model|adapter|step-\d+|config\.toml|report\.html|(store|model|trackers|afterword)\.json"
    r"|(q_heads|memory|shard-\d+|head-\w+)\.safetensors)(\.old)?\.partial"
)


def partial(path: Path) -> Path:
    """Return the path at which to build `path` before `publish`. Readers ignore this name."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def building(path: Path) -> Iterator[Path]:
    """Yield `partial(path)`, and remove it if the body fails: a full disk gets its room back."""
    try:
        yield partial(path)
    except BaseException:
        with suppress(OSError):
            _remove(partial(path))
        raise


def publish(path: Path) -> None:
    """Move `partial(path)` to `path`. A file never replaces a folder, nor a folder a file.

    A symbolic link is replaced itself: what it leads to is left alone.
    """
    built = partial(path)
    if path.exists() and path.is_dir() != built.is_dir():
        _remove(built)
        kind = "folder" if path.is_dir() else "file"
        raise UsageError(f"Cannot write {path}: a {kind} has that name. Move it, or use another.")
    for file in [built, *built.rglob("*")]:
        if file.is_file():
            sync(file)
    if built.is_dir() and os.path.lexists(path):
        discard(path)
    built.replace(path)
    if os.name == "posix":
        sync(path.parent)


def write_text(path: Path, text: str) -> None:
    with building(path) as built:
        built.write_text(text, encoding="utf-8", errors="backslashreplace")
        publish(path)


def append_text(path: Path, text: str) -> None:
    """Add all of a text to a file or, if the write fails, none of it."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise


def discard(folder: Path) -> None:
    """Delete a folder, renaming it first so that a half-deleted one is never taken for whole."""
    doomed = folder.with_name(f".{folder.name}.old.partial")
    _remove(doomed)
    _remove(folder.replace(doomed))


def is_partial(path: Path) -> bool:
    return bool(_OUR_PARTIAL.fullmatch(path.name))


def clear_partials(folder: Path) -> None:
    for path in filter(is_partial, folder.glob(".*.partial")):
        _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Flush a file or a folder to disk."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path, writes: bool = True) -> Iterator[None]:
    """Lock a folder against other writers. The system frees the lock when its holder dies."""
    if not writes:
        yield
        return
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(f"Another run is using {folder}. Choose another --out.") from None
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        clear_partials(folder)
        yield
    finally:
        lock.release()
