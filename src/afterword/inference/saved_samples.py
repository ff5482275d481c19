"""The file of `eval --save-samples`."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from afterword._support import atomic
from afterword._support.json_types import JsonObject
from afterword.errors import UsageError
from afterword.rollouts.summary import sample_line
from afterword.runs.folder import json_line
from afterword.settings.sources import names_in
from afterword.trajectory import Trajectory

_OUR_KEYS = {"model", "row", "prompt", "completion", "reward", "finish", "group", "rewards"}


class SavedSamples:
    """A JSON Lines file that gains each round as it is scored. It replaces only its own kind.

    An earlier file stays until the first round is written, and one that is cut off is removed.
    """

    def __init__(self, path: Path, *sources: object) -> None:
        self.path, self._has_begun = path.expanduser().absolute(), False
        with self._explained():
            if self.path.is_file() and not all(map(self._may_replace, sources)):
                raise UsageError(
                    f"{self.path} holds the data, or something other than saved samples. Choose "
                    "another --save-samples."
                )
            self.path.parent.mkdir(parents=True, exist_ok=True)
            is_new = not os.path.lexists(self.path)
            self.path.open("a").close()  # so that a place that cannot be written is refused now
            if is_new:
                self.path.unlink()

    def add(self, label: JsonObject, trajectories: Iterable[Trajectory]) -> None:
        lines = (label | sample_line(x) for x in trajectories)
        text = "".join(json_line(line) + "\n" for line in lines)
        with self._explained():
            if self._has_begun or self._is_stream():
                self._append(text)
            else:
                atomic.write_text(self.path.resolve(), text)
        self._has_begun = True

    def _append(self, text: str) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(text)
        except OSError:
            if not self._is_stream():
                self.path.resolve().unlink(missing_ok=True)
            raise

    def _is_stream(self) -> bool:
        return self.path.exists() and not self.path.is_file()

    def _may_replace(self, data: object) -> bool:
        if any(Path(x).expanduser().resolve() == self.path.resolve() for x in names_in(data)):
            return False
        with self.path.open("rb") as file:
            first = file.readline(2**26)
        try:
            return not first or json.loads(first).keys() >= _OUR_KEYS
        except (ValueError, AttributeError, RecursionError):
            return False

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"Cannot write {self.path}: {error.strerror}. Choose another --save-samples."
            ) from None
