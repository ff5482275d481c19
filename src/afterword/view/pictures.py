"""Make small copies of a run's pictures, which the page holds as `data:` URLs."""

import base64
import io
import re
from functools import lru_cache
from pathlib import Path

from afterword._support.json_types import JsonValue
from afterword._support.picture_files import decoded
from afterword.chat.pictures.picture import FOLDER
from afterword.errors import UsageError

_NAME = re.compile(rf"{FOLDER}/[0-9a-f]{{32}}\.[a-z]+")
_SIDE = 512  # pixels, at most


def named_in(message: JsonValue) -> list[str]:
    """List the run's pictures that a logged message names."""
    content = message.get("content") if isinstance(message, dict) else None
    parts = content if isinstance(content, list) else ()
    names = (part.get("image") for part in parts if isinstance(part, dict))
    return [name for name in names if isinstance(name, str) and _NAME.fullmatch(name)]


def thumbnails(folder: Path, names: set[str]) -> dict[str, str]:
    """Return a URL for each of these pictures that can be read, and lies within the run."""
    files = {name: (folder / name).resolve() for name in sorted(names)}
    inside = {k: x for k, x in files.items() if x.is_relative_to(folder.resolve()) and x.is_file()}
    urls = {name: _thumbnail(file) for name, file in inside.items()}
    return {name: url for name, url in urls.items() if url}


@lru_cache(256)
def _thumbnail(file: Path) -> str:
    try:
        image, _ = decoded(file.read_bytes(), str(file))
    except (OSError, UsageError):  # the page then says that it cannot be shown
        return ""
    image.thumbnail((_SIDE, _SIDE))
    small = io.BytesIO()
    image.save(small, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(small.getvalue()).decode()}"
