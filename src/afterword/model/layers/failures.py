"""Say why a probe failed: the model differs, or the fault is ours."""

import traceback
from pathlib import Path

from afterword.errors import is_out_of_memory
from afterword.model.layers.attention import NoFastPath

_OURS = Path(__file__).parents[1]
_HELPERS = ("torch", "numpy", "triton")  # raise for their callers


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def reason_for(error: Exception) -> str:
    """Explain a probe's error, by whose code raised it. A lack of memory is raised again."""
    if is_out_of_memory(error):
        raise error
    if isinstance(error, NoFastPath):
        return str(error)
    *_, (frame, line) = (
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _HELPERS
    )
    file = Path(frame.f_code.co_filename)
    if not file.is_relative_to(_OURS):
        return f"its forward is not standard ({first_line(error)})"
    place = f"{file.relative_to(_OURS.parent)}:{line}"
    return f"afterword has a bug at {place} ({first_line(error)}), which is worth reporting"
