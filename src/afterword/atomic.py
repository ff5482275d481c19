"""Writes that leave either the old thing or the whole new one, whenever the process dies."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from afterword.errors import UsageError


def partial(path: Path) -> Path:
    """Where to build `path` before `publish`. Readers ignore this name."""
    return path.with_name(f".{path.name}.partial")


def publish(path: Path) -> None:
    built = partial(path)
    for file in [built, *built.rglob("*")]:
        if file.is_file():
            sync(file)
    if path.is_dir():
        discard(path)
    built.replace(path)
    if os.name == "posix":
        sync(path.parent)


def write_text(path: Path, text: str) -> None:
    partial(path).write_text(text, encoding="utf-8", errors="backslashreplace")
    publish(path)


def discard(folder: Path) -> None:
    """Rename first, so that a half-deleted folder is never taken for a whole one."""
    doomed = folder.with_name(f".{folder.name}.old.partial")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.replace(doomed))


def clear_partials(folder: Path) -> None:
    for path in folder.glob(".*.partial"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path, writes: bool = True) -> Iterator[None]:
    """Be a folder's one writer. The system frees the lock when its holder dies."""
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
