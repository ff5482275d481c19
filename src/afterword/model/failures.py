"""Say why a probe failed: the model differs, or the fault is ours."""

import traceback
from pathlib import Path

import numpy as np
import torch

from afterword.errors import is_out_of_memory
from afterword.model.attention import NoFastPath

_OURS = Path(__file__).parents[1]
_HELPERS = [Path(library.__file__).parent for library in (torch, np)]  # raise for their callers


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def reason_for(error: Exception) -> str:
    """Explain a probe's error, by whose code raised it. A lack of memory is raised again."""
    if is_out_of_memory(error):
        raise error
    if isinstance(error, NoFastPath):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    *_, frame = (x for x in frames if not any(map(Path(x.filename).is_relative_to, _HELPERS)))
    if not (file := Path(frame.filename)).is_relative_to(_OURS):
        return f"its forward is not standard ({first_line(error)})"
    place = f"{file.relative_to(_OURS.parent)}:{frame.lineno}"
    return f"afterword has a bug at {place} ({first_line(error)}), which is worth reporting"
