"""The file of `eval --save-samples`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from afterword.errors import UsageError
from afterword.rollouts.summary import sample_line
from afterword.runs.folder import json_line
from afterword.trajectory import Trajectory

_OUR_KEYS = {"model", "row", "prompt", "completion", "reward", "finish", "group", "rewards"}


class SavedSamples:
    """A JSON Lines file that gains each round as it is scored. It replaces only its own kind."""

    def __init__(self, path: Path, data: Any) -> None:
        self.path, self._mode = path.expanduser().absolute(), "w"
        with self._explained():
            if self.path.is_file() and not self._may_replace(data):
                raise UsageError(
                    f"{self.path} holds the data, or something other than saved samples. Choose "
                    "another --save-samples."
                )
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.open("a").close()  # so that a place that cannot be written is refused now

    def add(self, label: dict[str, Any], trajectories: Iterable[Trajectory]) -> None:
        lines = (label | {"row": x.row} | sample_line(x) for x in trajectories)
        with self._explained(), self.path.open(self._mode, encoding="utf-8") as file:
            file.writelines(json_line(line) + "\n" for line in lines)
        self._mode = "a"

    def _may_replace(self, data: Any) -> bool:
        if isinstance(data, str) and Path(data).expanduser().resolve() == self.path.resolve():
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
