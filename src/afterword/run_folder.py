"""The run folder: its config and its logs."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from afterword import atomic
from afterword.errors import UsageError
from afterword.settings.config_file import config_text, read_config

LOGS = ("metrics", "samples", "evals", "eval_samples")


class RunFolder:
    """With `writes` off, as in every process but the first, it only reads."""

    def __init__(self, path: str | Path, writes: bool = True) -> None:
        self.path, self.writes = Path(path).expanduser(), writes

    def config(self) -> dict[str, Any] | None:
        file = self.path / "config.toml"
        return (
            read_config(file) if file.exists() and (self.path / "metrics.jsonl").exists() else None
        )

    def check_is_free(self, resume: bool) -> None:
        if self.config() is not None:
            if not resume:
                raise UsageError(
                    f"{self.path} already holds a run. Continue it with --resume, or choose "
                    "another --out."
                )
        elif self.path.exists() and (not self.path.is_dir() or any(self._foreign_files())):
            raise UsageError(f"{self.path} is not an empty folder. Choose a new --out.")

    def begin(self, config: Mapping[str, Any], log_sizes: Mapping[str, int]) -> None:
        """Write the config, and cut the logs back to where a checkpoint left them."""
        if not self.writes:
            return

        self._log("metrics").touch()
        for name in LOGS:
            if self._log(name).exists():
                os.truncate(self._log(name), min(log_sizes.get(name, 0), self._size(name)))
        atomic.write_text(self.path / "config.toml", config_text(config))

    def append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        if self.writes:
            with self._log(name).open("a", encoding="utf-8") as file:
                file.writelines(json_line(line) + "\n" for line in lines)

    def read(self, name: str, steps: Iterable[int] | None = None) -> Iterator[dict[str, Any]]:
        """A log's lines, or those of some steps."""
        starts = "{" if steps is None else tuple(f'{{"step": {step},' for step in steps)
        if not self._log(name).exists():
            return
        with self._log(name).open(encoding="utf-8") as file:
            for number, line in enumerate(file, 1):
                # A line with no end is still being written, or its writer was killed.
                if line.endswith("\n") and line.startswith(starts):
                    try:
                        yield json.loads(line)
                    except ValueError:
                        raise UsageError(f"Line {number} of {file.name} is not JSON.") from None

    def synced_log_sizes(self) -> dict[str, int]:
        names = [name for name in LOGS if self._log(name).exists()]
        for name in names:
            atomic.sync(self._log(name))
        return {name: self._size(name) for name in names}

    def _log(self, name: str) -> Path:
        return self.path / f"{name}.jsonl"

    def _size(self, name: str) -> int:
        return self._log(name).stat().st_size

    def _foreign_files(self) -> Iterator[Path]:
        """All but what a run leaves when it is killed while creating its folder."""
        for file in self.path.iterdir():
            is_empty_log = file == self._log("metrics") and not self._size("metrics")
            if not (file.name == ".lock" or file.name.endswith(".partial") or is_empty_log):
                yield file


def json_line(values: Mapping[str, Any]) -> str:
    """Strict JSON, in ASCII, so that no character of a completion can act on a terminal."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }
    return json.dumps(finite, default=str)
