"""A model's files: in a folder, or on the Hub at one commit."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import transformers

from afterword._support.json_types import JsonObject
from afterword._support.pretrained import from_pretrained, no_progress_bars
from afterword.errors import UsageError, is_disk_full


@dataclass(frozen=True)
class ModelFiles:
    """A folder or a Hub repository. A name that is neither has no files, and fails to load."""

    name: str
    revision: str | None = None  # on the Hub

    @classmethod
    def on_hub(cls, name: str, revision: str | None = None) -> Self:
        """Pin a Hub name to the commit that `revision` stands for. Offline, the cache knows it."""
        for file in ("config.json", "adapter_config.json"):
            with suppress(OSError, ValueError):  # loading will say what is wrong
                path = _cached(name, file, revision)
                if path:
                    return cls(name, path.parent.name)  # the cache has snapshots/COMMIT/FILE
        return cls(name, revision)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    def find(self, file: str) -> Path | None:
        """Return the path of a file, which is downloaded if need be; None if there is none."""
        if self.is_local or self.revision is None:
            path = Path(self.name, file)
            return path if path.is_file() else None
        try:
            return _cached(self.name, file, self.revision)
        except OSError as error:
            if is_disk_full(error):
                raise
            reason = str(error).strip().partition("\n")[0]
            raise UsageError(f"Cannot fetch {file} of {self.name}: {reason}") from error

    def read_json(self, file: str) -> JsonObject:
        """Read a file that holds a JSON object. A missing file gives an empty one."""
        path = self.find(file)
        if path is None:
            return {}
        with suppress(ValueError, RecursionError):
            content = json.loads(path.read_bytes())
            if isinstance(content, dict):
                return content
        raise UsageError(f"{file} of {self.name} is damaged: download or copy it again.")

    def load(self, auto_class: Any, **options: Any) -> Any:
        """Call `auto_class.from_pretrained` on these files."""
        pinned = {"revision": self.revision} if self.revision else {}
        return from_pretrained(auto_class, self.name, **pinned, **options)

    def load_tokenizer(self) -> Any:
        # An adapter has no config.json, which transformers takes for a failure when it is offline.
        is_adapter = self.find("adapter_config.json") and not self.find("config.json")
        options = {"config": transformers.PreTrainedConfig()} if is_adapter else {}
        return self.load(transformers.AutoTokenizer, **options)


def _cached(name: str, file: str, revision: str | None) -> Path | None:
    with no_progress_bars():
        path = transformers.utils.cached_file(
            name, file, revision=revision, _raise_exceptions_for_missing_entries=False
        )
    return Path(path) if path else None
