"""The judge's HTTP client, which sends each key only to the server that it is meant for."""

import ipaddress
import os
import re
from typing import TYPE_CHECKING

import httpx2

from afterword.errors import UsageError
from afterword.settings.judge import KEY_VARIABLE

if TYPE_CHECKING:
    from openai import AsyncOpenAI

_OPENAI_HOST = re.compile(r"([a-z0-9-]+\.)?api\.openai\.com")  # with its regions, such as eu.


def api_key(url: str, variable: str = KEY_VARIABLE) -> str:
    """Read the key for `url` from the environment. No config or tracker holds it."""
    for name in (variable, "OPENAI_API_KEY") if _is_openai(url) else (variable,):
        key = os.environ.get(name)
        if key is not None:
            if not (key.isascii() and key.strip().isprintable()):  # the client would print it
                raise UsageError(f"{name} has a character that no key has. Set it again.")
            return key.strip()
    return ""


def judge_client(url: str, key: str, seconds: float, retries: int) -> "AsyncOpenAI":
    """Build a client for the API at `url`. `seconds` limits one attempt at a request."""
    import openai  # slow to import

    key = key or "none"  # the client insists on one

    async def replace_headers(request: httpx2.Request) -> None:
        # The client fills any header from OPENAI_* variables, so each is written anew.
        request.headers.clear()
        request.headers.update(
            {
                "Host": request.url.netloc.decode(),
                "Content-Length": str(len(request.content)),
                "Content-Type": "application/json",
                "Accept": "application/json",
                "User-Agent": "afterword",
                "Authorization": f"Bearer {key}",
                "X-Stainless-Raw-Response": "true",  # the client reads this back itself
            }
        )

    http_client = openai.DefaultAsyncHttpxClient(
        follow_redirects=False,  # one would take the data to a host that the user did not name
        trust_env=not _is_plain_loopback(url),  # a proxy would read what is meant for this machine
        event_hooks={"request": [] if _is_openai(url) else [replace_headers]},
    )
    return openai.AsyncOpenAI(
        base_url=url, api_key=key, max_retries=retries, timeout=seconds, http_client=http_client
    )


def _is_openai(url: str) -> bool:
    parts = httpx2.URL(url)  # the client's own parser, so that both see one host
    is_secure = parts.scheme == "https" and parts.port in (None, 443)
    return is_secure and bool(_OPENAI_HOST.fullmatch(parts.host))


def _is_plain_loopback(url: str) -> bool:
    parts = httpx2.URL(url)
    try:
        address = ipaddress.ip_address(parts.host)
        is_loopback = address.is_loopback or address.is_unspecified
    except ValueError:
        is_loopback = parts.host == "localhost"
    return is_loopback and parts.scheme == "http"
