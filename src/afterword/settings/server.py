"""The settings of sampling from vLLM."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, PositiveFloat

from afterword.errors import UsageError
from afterword.settings.base import Settings, needs
from afterword.settings.types import MAY_CHANGE, PRIVATE, OneOrMore

KEY_VARIABLE = "VLLM_API_KEY"  # which vLLM reads too
MOST_TEMPERATURE = 2.0  # vLLM's limit


def _checked_urls(urls: list[str]) -> list[str]:
    """Check base URLs. A UsageError's message does not repeat the value, which may hold a key."""
    if urls == ["none"]:
        return []
    if any(set("@?#") & set(url) for url in urls):
        raise UsageError(
            "as it has a password or a query, which the run would store. Give the base URL alone, "
            f"and any key in {KEY_VARIABLE}"
        )
    for parts in map(urlsplit, urls):
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("give base URLs, such as http://127.0.0.1:8000, with spaces between")
    bases = [url.rstrip("/").removesuffix("/v1") for url in urls]
    if len(set(bases)) < len(bases):
        raise ValueError("name each server once")
    return bases


class ServerSettings(Settings):
    """The vLLM servers that sample for a run."""

    title = "Server"

    server: Annotated[list[str], OneOrMore, AfterValidator(_checked_urls), MAY_CHANGE, PRIVATE] = []
    """Sample from these vLLM servers, which must see `out` at the same path. `none` samples in
    this process, also where a config or a resumed run names servers."""
    server_timeout: Annotated[PositiveFloat, MAY_CHANGE] = 300
    """Seconds that a server may take to load weights or to show that it is up, and that the run
    waits when no server is."""

    def unused(self) -> dict[str, str]:
        return needs(self.server, "a server", "server_timeout")
