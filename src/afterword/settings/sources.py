"""Tell the names of data files from rows that are given in Python."""

# ruff: noqa: PTH111, PTH112, PTH113, PTH117 - pathlib raises on text that could not be a path

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from afterword._support.json_types import JsonValue

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_PARTS = re.compile(r"(?P<name>.*?)(:(?P<config>[^@/\\]+))?(@(?P<split>[^@/\\]+))?", re.DOTALL)
_DELIMITED = re.compile(r"\.(csv|tsv|txt)(\.gz)?\Z", re.IGNORECASE)
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|xlsx?)(\.gz)?\Z", re.IGNORECASE)


class Files(list[str]):
    """The names of several files, folders or Hub data sets, which are read as one table."""


def as_source(value: object) -> object:
    """Turn a path into text, and a list of names into `Files`. Rows are returned as they are."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple) and _are_names(value):
        names = Files(map(os.fspath, value))
        return names if len(names) > 1 else names[0]
    return value


DataSource = Annotated[Any, BeforeValidator(as_source)]


def names_in(source: object) -> list[str]:
    """List the names that a source consists of. Rows have none."""
    if isinstance(source, Files):
        return list(source)
    return [source] if isinstance(source, str) else []


def split_name(name: str) -> tuple[str, str | None, str | None]:
    """Split NAME[:CONFIG][@SPLIT] into its three parts."""
    parts = _PARTS.fullmatch(name)
    assert parts is not None  # it matches any text
    return parts["name"], parts["config"], parts["split"]


def may_have_header(name: str) -> bool:
    """Check whether a name is that of a CSV, TSV or text file, or of a folder that holds one."""
    if _DELIMITED.search(name):
        return True
    folder = os.path.expanduser(name if os.path.isdir(name) else split_name(name)[0])
    return os.path.isdir(folder) and any(_DELIMITED.search(x.name) for x in Path(folder).rglob("*"))


def _are_names(items: Sequence[JsonValue]) -> bool:
    """Check whether a list names sources, and is not a list of prompts.

    One file that exists decides it, so that a mistyped name beside it is not trained on.
    """
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        return False
    return isinstance(items, Files) or any(map(_is_file, items)) or all(map(_is_name, items))


def _is_file(item: str | os.PathLike[str]) -> bool:
    if not isinstance(item, str):
        return True
    return bool(_DATA_FILE.search(item)) and os.path.isfile(os.path.expanduser(item))


def _is_name(text: str) -> bool:
    name = split_name(text)[0]
    if name.strip("./") and os.path.isdir(os.path.expanduser(name)):
        return True
    if _DATA_FILE.search(text):
        return os.path.isabs(text) or len(text.split()) == 1
    # With letters on both sides, so that "3/4" stays a prompt.
    return bool(HUB_NAME.fullmatch(name) and re.search(r"[a-z].*/.*[a-z]", name, re.IGNORECASE))
