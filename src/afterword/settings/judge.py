"""The settings of the reward `judge:RUBRIC_FILE`."""

import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Json, PositiveInt

from afterword._support.secrets import hide
from afterword.errors import UsageError
from afterword.settings.base import Settings
from afterword.settings.types import MAY_CHANGE, PRIVATE, NonEmpty

KEY_VARIABLE = "AFTERWORD_JUDGE_API_KEY"
# A part of a URL's path that may be a key: a long run of letters and digits, or a UUID.
_KEY_LIKE = re.compile(r"[A-Za-z0-9]{16}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def rubric_file(reward: object) -> Path | None:
    """Return the file of judge:RUBRIC_FILE; None for other rewards, even judge:FUNCTION."""
    if not isinstance(reward, str) or not reward.startswith("judge:"):
        return None
    name = reward.removeprefix("judge:")
    file = Path(name).expanduser()
    return file if not name.isidentifier() or file.is_file() else None


def checked_url(url: str, key_variable: str = KEY_VARIABLE) -> str:
    """Check a base URL. A UsageError's message does not repeat the value, which may hold a key."""
    if set("@?#") & set(url):
        raise UsageError(
            "as it has a password or a query, which might be stored. Give the base URL alone, "
            f"and any key in {key_variable}"
        )
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable():
        raise UsageError("in its form: give a base URL, such as http://127.0.0.1:8000/v1")
    for segment in filter(_KEY_LIKE.search, parts.path.split("/")):
        hide(segment)
    return url.rstrip("/").removesuffix("/chat/completions")


def _checked_fields(fields: dict[str, Any]) -> dict[str, Any]:
    for name in fields:
        if name in ("model", "messages", "stream", "n"):
            raise UsageError(f"as {name} is set by the judge itself")
    return fields


class JudgeSettings(Settings):
    """The server that judges completions."""

    title = "Judge"

    judge_url: Annotated[
        Annotated[str, AfterValidator(checked_url)] | None, MAY_CHANGE, PRIVATE
    ] = None
    """The base URL of the judge's OpenAI-compatible API, as `afterword serve` prints it. Its key is
    read from AFTERWORD_JUDGE_API_KEY. Only OpenAI's own host is sent OPENAI_API_KEY."""
    judge_model: NonEmpty | None = None
    """The judge's name at that URL."""
    judge_concurrency: Annotated[PositiveInt, MAY_CHANGE] = 16
    """The most requests that each process has open to a judge at once."""
    judge_kwargs: Annotated[
        dict[str, Any] | Json[dict[str, Any]], AfterValidator(_checked_fields), PRIVATE
    ] = {}
    """More fields for each request, as JSON: {"max_tokens": 2000}. temperature is 0 if not here,
    and a field that is null is not sent."""
