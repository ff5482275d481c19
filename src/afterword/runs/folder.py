"""Read and write a run folder's config and logs."""

import json
import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from afterword._support import atomic
from afterword._support.json_types import JsonObject, JsonValue
from afterword.chat.pictures.picture import FOLDER, Picture
from afterword.errors import UsageError
from afterword.settings.config_file import Config, config_text

log = logging.getLogger(__name__)

LOGS = ("metrics", "samples", "evals", "eval_samples")
_STEP = re.compile(rb'\{"step": (\d+),')


class RunFolder:
    """A run's folder. With `writes` off, as in every process but the first, it only reads."""

    def __init__(self, path: str | Path, writes: bool = True) -> None:
        self.path, self.writes = Path(path).expanduser(), writes

    def holds_run(self) -> bool:
        others = (self._log("metrics"), self.path / "checkpoints")
        return (self.path / "config.toml").exists() and any(x.exists() for x in others)

    def check_is_free(self, resume: bool) -> None:
        """Refuse a folder that holds other files, or a run that is not being resumed."""
        if self.holds_run():
            if not resume:
                raise UsageError(
                    f"{self.path} already holds a run. Continue it with --resume, or choose "
                    "another --out."
                )
            self._check_subfolders()
        elif self.path.exists() and (not self.path.is_dir() or any(self._foreign_files())):
            raise UsageError(f"{self.path} is not an empty folder. Choose a new --out.")

    def begin(self, config: Config, step: int | None, is_evaluated: bool = True) -> None:
        """Write the config, and cut the logs back to a checkpoint's step, or to nothing."""
        if not self.writes:
            return
        self._log("metrics").touch()
        for name in LOGS:
            last = -1 if step is None else step if is_evaluated or name == "samples" else step - 1
            reached = _cut(self._log(name), last) if self._log(name).exists() else 0
            if name == "metrics" and reached < last:
                log.warning(
                    "%s has lost its lines for steps %d to %d. Training is not affected.",
                    self._log(name),
                    reached + 1,
                    last,
                )
        atomic.write_text(self.path / "config.toml", config_text(config))
        if step and (self.path / "model").exists() and self.model_step() is None:
            self.note_model(step)  # in format 1, a model came with the checkpoint of its step

    def note_model(self, step: int) -> None:
        """Record the step whose weights `model/` holds."""
        atomic.write_text(self.path / "model.json", json.dumps({"step": step}))

    def model_step(self) -> int | None:
        """Return the step whose weights `model/` holds, if that is known."""
        try:
            return int(json.loads((self.path / "model.json").read_bytes())["step"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def link_best(self, step: int | None) -> Path | None:
        """Make `best` a link to a step's checkpoint, or remove it. Returns the way to that step."""
        link = self.path / "best"
        if self.writes and link.is_symlink():
            link.unlink()
        if step is None:
            return None
        try:
            if self.writes:
                link.symlink_to(self.checkpoint(step).relative_to(self.path), True)
        except OSError:  # the file system has no links, or the name is the user's
            return self.checkpoint(step)
        return link

    def last_step(self) -> int:
        """Return the latest step that is logged or saved, or 0."""
        saved = saved_steps(self.path).values()
        if not self._log("metrics").exists():
            return max(saved, default=0)
        with self._log("metrics").open("rb") as file:
            logged = [int(match[1]) for match in map(_STEP.match, file) if match]
        return max([0, *saved, *logged])

    def append(self, name: str, lines: Iterable[Mapping[str, JsonValue]]) -> None:
        if self.writes:
            text = "".join(json_line(line, self._saved) + "\n" for line in lines)
            atomic.append_text(self._log(name), text)

    def read(self, name: str, steps: Iterable[int] | None = None) -> Iterator[JsonObject]:
        """Yield a log's lines, or those of some steps."""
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

    def sync_logs(self) -> None:
        for name in LOGS:
            if self.writes and self._log(name).exists():
                atomic.sync(self._log(name))

    def _check_subfolders(self) -> None:
        """Refuse a blocked subfolder now, not when the steps are done and cannot be saved."""
        for path in (self.path / name for name in ("checkpoints", "model", "adapter")):
            if path.exists() and not path.is_dir():
                raise UsageError(f"{path} is a file, and the run needs a folder there. Move it.")
        link = self.path / "checkpoints"
        if link.is_symlink() and not link.exists():
            raise UsageError(f"{link} links to {link.readlink()}, which is missing. Restore it.")

    def _saved(self, value: object) -> str:
        """Name a value that JSON has no form for. A picture's name is that of a copy here."""
        if isinstance(value, Picture) and not (self.path / str(value)).exists():
            (self.path / FOLDER).mkdir(exist_ok=True)
            with atomic.building(self.path / str(value)) as built:
                built.write_bytes(value.content())
                atomic.publish(self.path / str(value))
        return str(value)

    def _log(self, name: str) -> Path:
        return self.path / f"{name}.jsonl"

    def _foreign_files(self) -> Iterator[Path]:
        """Yield all files but those that a run leaves if killed while creating its folder."""
        for file in self.path.iterdir():
            is_empty_log = file == self._log("metrics") and not file.stat().st_size
            if not (file.name == ".lock" or atomic.is_partial(file) or is_empty_log):
                yield file


def saved_steps(run_folder: Path) -> dict[Path, int]:
    """Map each of a run's checkpoint folders to its step, oldest first."""
    steps = [(x.name.removeprefix("step-"), x) for x in run_folder.glob("checkpoints/step-*")]
    return {path: step for step, path in sorted((int(n), x) for n, x in steps if n.isdecimal())}


def _cut(path: Path, last: int) -> int:
    """Keep a log's whole lines up to the step `last`. Returns the last step that is left."""
    size, reached = 0, 0
    with path.open("rb") as file:
        for line in file:
            match = _STEP.match(line)
            if last < 0 or (match and int(match[1]) > last):
                break
            if match and line.endswith((b"}\n", b"}\r\n")):
                size, reached = file.tell(), int(match[1])
    os.truncate(path, size)
    return reached


def json_line(values: Mapping[str, JsonValue], as_text: Callable[[object], str] = str) -> str:
    """Serialise as strict ASCII JSON, so that no completion's character can act on a terminal."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }
    return json.dumps(finite, default=as_text)
