"""The types and marks that settings' fields share."""

import os
from enum import Enum
from typing import Annotated, Any

from pydantic import BeforeValidator, Field


class Mark(Enum):
    """What a run must know of a setting, to store it and to resume."""

    MAY_CHANGE = "a resume may change it, as it has no bearing on what is learnt"
    PATH = "it may name a file or folder"
    FUNCTION = "it may name users' code, as FILE.py:NAME"
    PRIVATE = "it may hold a key, which is masked"


MAY_CHANGE, PATH, FUNCTION, PRIVATE = Mark


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _named(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


OneOrMore = BeforeValidator(_listed)
NameOrObject = Annotated[Any, BeforeValidator(_named)]  # a name or path, or in Python a live object
Column = int | str
NonEmpty = Annotated[str, Field(min_length=1)]
