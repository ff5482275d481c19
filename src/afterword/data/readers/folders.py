"""Read data sets of many files: a folder, one that `datasets` saved, or one on the Hub."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from afterword._support.json_types import JsonValue
from afterword.data.readers.files import READERS, SPREADSHEETS, kind_of
from afterword.data.readers.rows import Rows
from afterword.errors import UsageError

log = logging.getLogger(__name__)

FileReader = Callable[[Path], Rows]

# The words by which the Hub tells a file's split, from its name or its folder's.
_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation", "holdout", "heldout"),
}
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)\.\w+|(config|dataset_infos?|dataset_dict)\.json|~\$.*", re.IGNORECASE
)


def read_hub(name: str, config: str | None, split: str | None) -> Rows:
    with _loading(name) as datasets:
        return Rows(datasets.load_dataset(name, config, split=split or "train"), is_typed=True)


def read_folder(folder: Path, read: FileReader, config: str | None, split: str | None) -> Rows:
    """Read the rows of one split, or of every file where the names show no splits."""
    if (folder / "dataset_dict.json").is_file():
        folder, split = folder / (split or "train"), None
    if (folder / "state.json").is_file() and not split:
        with _loading(folder) as datasets:
            return Rows(datasets.load_from_disk(str(folder)), is_typed=True)
    if config or _has_card(folder):
        with _loading(folder) as datasets:
            listed = datasets.load_dataset_builder(str(folder), config).config.data_files
        if (split or "train") not in listed:
            raise _no_split(folder, split or "train", list(map(str, listed)))
        files = [Path(file) for file in listed[split or "train"]]
    else:
        files = _in_split(folder, _data_files(folder), split)
    if not files or not all(kind_of(file) in (*READERS, *SPREADSHEETS) for file in files):
        return read_hub(str(folder), config, split)  # Arrow, or another format that it knows
    return _joined(files, read)


def _has_card(folder: Path) -> bool:
    """Check whether a README lists each split's files, as in a data set cloned from the Hub."""
    card = folder / "README.md"
    return card.is_file() and bool(re.match(rb"---.*?\nconfigs:", card.read_bytes(), re.DOTALL))


def _data_files(folder: Path) -> list[Path]:
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if not any(part.startswith((".", "__")) for part in file.relative_to(folder).parts)
        and not file.is_dir()
        and not _NOT_DATA.fullmatch(file.name)
    ]
    tables = [file for file in files if kind_of(file) in READERS and kind_of(file) != ".txt"]
    chosen = tables or [file for file in files if kind_of(file) in (".txt", *SPREADSHEETS)]
    others = sorted({file for file in files if file.suffix} - set(chosen))
    if chosen and others:
        log.warning("%s: left out %s, in another format.", folder, _listed(others, folder))
    return chosen


def _in_split(folder: Path, files: list[Path], split: str | None) -> list[Path]:
    splits = {file: _split_of(file.relative_to(folder)) for file in files}
    known = sorted({name for name in splits.values() if name})
    if not files or (split is None and set(known) <= {"train"}):
        return files
    unnamed = [file for file in files if not splits[file]]
    if split is None and unnamed:
        raise UsageError(
            f"Some files in {folder} are named for a split, but not {_listed(unnamed, folder)}. "
            f"Rename or move those, name one file, or give {folder}@{known[0]}."
        )
    wanted = _split_of(Path(split or "train"))
    if wanted not in known:
        raise _no_split(folder, split or "train", known)
    chosen = [file for file in files if splits[file] == wanted]
    if split is None:
        log.info("%s: reading the train split, %s.", folder, _listed(chosen, folder))
    return chosen


def _split_of(file: Path) -> str | None:
    words = re.findall(r"[a-z]+", str(file).lower())
    return next((split for word in words for split in _SPLITS if word in _SPLITS[split]), None)


def _no_split(folder: Path, split: str, known: list[str]) -> UsageError:
    cure = f"Give {folder}@SPLIT with one of: {', '.join(known)}." if known else "Name a file."
    return UsageError(f"{folder} has no split {split!r}. {cure}")


def _joined(files: list[Path], read: FileReader) -> Rows:
    """Concatenate the files' rows. A column that only some have is None in the others."""
    rows: list[JsonValue] = []
    columns: dict[str, str] = {}
    stems: dict[Path, Path] = {}
    doubt, is_typed = None, True
    for file in files:
        stem = file.with_name(file.name.lower().removesuffix(".gz")).with_suffix("")
        twin = stems.setdefault(stem, file)
        if twin != file:
            raise UsageError(f"{twin} and {file} may hold the same rows. Name one, or move one.")
        part = read(file)
        # `text` is the name that `datasets` gives to a folder's lines.
        values = [{"text": x} if isinstance(x, str) else x for x in part.values]
        own = {k.strip().lower(): k for x in values if isinstance(x, dict) for k in x}
        if not (own.keys() <= columns.keys() or columns.keys() <= own.keys()):
            raise UsageError(
                f"{file} has the columns {list(own.values())!r:.200}, and the files before it "
                f"have {list(columns.values())!r:.200}. Name one file, or move those that do not "
                f"belong. {part.doubt or doubt or ''}".strip()
            )
        rows += values
        columns |= own
        doubt, is_typed = doubt or part.doubt, is_typed and part.is_typed
    for row in rows:
        if isinstance(row, dict) and len(row) < len(columns):
            present = {key.strip().lower() for key in row}
            row.update({name: None for key, name in columns.items() if key not in present})
    return Rows(rows, doubt, is_typed)


def _listed(files: list[Path], folder: Path) -> str:
    names = ", ".join(str(file.relative_to(folder)) for file in files[:3])
    return names if len(files) <= 3 else f"{names} and {len(files) - 3} more"


@contextmanager
def _loading(name: str | Path) -> Iterator[ModuleType]:
    import datasets  # slow to import

    try:
        yield datasets
    except Exception as error:  # the Hub's client has errors of many kinds
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"{name} is neither a file nor a data set that loads. ({reason})"
        ) from error
