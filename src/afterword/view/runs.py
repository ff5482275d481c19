"""Find the runs in the folders that the user named, as they come and go."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from afterword.errors import UsageError
from afterword.view.run import ViewedRun

_DEPTH = 2  # of folders within a named one, as in runs/sweep/a


class Runs:
    """The runs that may be shown. A request names one of these, and never a path."""

    def __init__(self, paths: Sequence[str | Path]) -> None:
        self.roots = [Path(path).expanduser().resolve() for path in paths]
        for path, root in zip(paths, self.roots, strict=True):
            if not root.is_dir():
                raise UsageError(f"{path} is not a folder. Name a run, or a folder of runs.")
        self._runs: dict[str, ViewedRun] = {}
        self.refresh()

    def refresh(self) -> list[ViewedRun]:
        found = {
            folder: root.name if folder == root else folder.relative_to(root).as_posix()
            for root in self.roots
            for folder in _runs_in(root, _DEPTH)
        }
        folders = dict(zip(distinct_names(list(found.items())), found, strict=True))
        for name, run in list(self._runs.items()):
            if folders.get(name) != run.folder:
                self._runs.pop(name).close()
        self._runs = {
            name: self._runs.get(name) or ViewedRun(name, folder)
            for name, folder in folders.items()
        }
        return list(self._runs.values())

    def named(self, name: str) -> ViewedRun:
        if name not in self._runs:
            raise UsageError(f"There is no run called {name!r:.80} here. It may have been deleted.")
        return self._runs[name]

    def close(self) -> None:
        for run in self._runs.values():
            run.close()


def distinct_names(runs: list[tuple[Path, str]]) -> list[str]:
    """Name each run by its short name or, where two share that, by enough of its path."""
    counts = Counter(name for _, name in runs)
    names = []
    for folder, name in runs:
        if counts[name] > 1:
            shared = os.path.commonpath([x.parent for x, other in runs if other == name])
            name = folder.relative_to(shared).as_posix()
        names.append(name)
    return names


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    try:
        if (folder / "metrics.jsonl").exists():
            yield folder
            return
        entries = list(os.scandir(folder)) if depth else []
        inner = sorted(x.name for x in entries if x.is_dir() and not x.name.startswith("."))
    except OSError:  # it was deleted just now, or is not ours to read
        return
    for name in inner:
        yield from _runs_in(folder / name, depth - 1)
