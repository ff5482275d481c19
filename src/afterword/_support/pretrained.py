"""Load from the Hub or a folder, with an error that a user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import transformers

from afterword.errors import UsageError, is_disk_full, is_out_of_memory


def from_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """Call `auto_class.from_pretrained` quietly, and turn its failures into UsageErrors."""
    try:
        with no_progress_bars():
            return auto_class.from_pretrained(name, **options)
    except Exception as error:  # each file format's reader has errors of its own
        if is_out_of_memory(error) or is_disk_full(error) or isinstance(error, UsageError):
            raise
        reason = str(error).strip().partition("\n")[0]
        cure = _damage(Path(name)) or "Give a Hub name, a model folder or a run folder."
        raise UsageError(f"Cannot load the model {name!r}. {cure} ({reason})") from error


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hide transformers' progress bars, and then put the caller's choice back."""
    earlier = transformers.logging.set_tqdm_hook(
        lambda factory, arguments, options: factory(*arguments, **options | {"disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(earlier)


def _damage(folder: Path) -> str | None:
    """Name a file of the folder that is not whole, with the cure."""
    patterns = ("*.safetensors", "tokenizer*", "pytorch_model*.bin")
    for file in (x for pattern in patterns for x in sorted(folder.glob(pattern)) if x.is_file()):
        with file.open("rb") as opened:
            if opened.read(23) == b"version https://git-lfs":
                return f"{file.name} is only a Git LFS pointer: run `git lfs pull` there."
        if file.suffix == ".safetensors":
            try:
                safetensors.safe_open(file, "pt")
            except (safetensors.SafetensorError, OSError):
                return f"{file.name} is cut off or damaged: download or copy it again."
    return None
