"""Ask an OpenAI-compatible server for replies. A request that fails ends the evaluation."""

import asyncio
import json
import threading
from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from afterword._support.json_types import JsonObject
from afterword._support.secrets import hide, masked, without_known
from afterword._support.terminal import one_line
from afterword.errors import UsageError
from afterword.inference.settings import EVAL_KEY_VARIABLE
from afterword.rewards.judge_client import api_key, judge_client

RETRIES = 4
_SECONDS = 600  # for one attempt
_READ_CHARACTERS = 10_000  # of an error's text, in which keys are masked before it is cut


class ServerReply(NamedTuple):
    """What a server answered to one request."""

    content: str
    reasoning: str  # if the server has split it from the content
    calls: list[JsonObject]  # of tools, each with its arguments as the server wrote them
    is_cut_off: bool
    tokens: int


class ServerClient:
    """Sends requests from its own thread. The episodes' driver waits on it as on a sampler."""

    is_remote = True
    busy_seconds = 0.0

    def __init__(self, url: str) -> None:
        if not find_spec("openai"):
            raise UsageError("url needs a client: pip install 'afterword[agents]'.")
        key = api_key(url, EVAL_KEY_VARIABLE)
        hide(key)
        parts = urlsplit(url)  # its path may hold a key
        self._name = f"The server at {parts.scheme}://{parts.netloc}"
        self._client = judge_client(url, key, _SECONDS, RETRIES)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def ask(self, fields: JsonObject, where: str) -> Future[ServerReply]:
        """Send a chat, if `fields` has `messages`, or else plain text. `where` names its row."""
        return asyncio.run_coroutine_threadsafe(self._ask(fields, where), self._loop)

    def serving(self) -> AbstractContextManager[None]:
        return nullcontext()

    def wait(self, futures: Collection[Future[Any]], seconds: float | None = None) -> None:
        wait(futures, seconds, FIRST_COMPLETED)

    def close(self) -> None:
        """Drop any requests that are still open, and end the thread."""
        asyncio.run_coroutine_threadsafe(self._drop_requests(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _drop_requests(self) -> None:
        requests = asyncio.all_tasks() - {asyncio.current_task()}
        for request in requests:
            request.cancel()
        await asyncio.gather(*requests, return_exceptions=True)
        await self._client.close()

    async def _ask(self, fields: JsonObject, where: str) -> ServerReply:
        import openai  # slow to import

        route = self._client.chat.completions if "messages" in fields else self._client.completions
        try:
            body = (await route.with_raw_response.create(**fields)).http_response.text
        except openai.APITimeoutError:
            raise self._error(
                f"took over {_SECONDS} seconds on {where}. Lower concurrency."
            ) from None
        except openai.APIConnectionError:
            raise self._error("cannot be reached. Start it, or correct url.") from None
        except openai.APIStatusError as error:
            raise self._refusal(error.status_code, error.response.text, where) from None
        try:
            reply = _parsed(without_known(json.loads(body)))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._error(f"gave no whole completion for {where}: {_excerpt(body)}") from None
        if reply.tokens > fields["max_tokens"] + 1:  # some count the EOS
            raise self._error(
                f"does not obey max_new_tokens: it gave {reply.tokens} tokens for {where}."
            )
        return reply

    def _refusal(self, status: int, body: str, where: str) -> UsageError:
        if status in (401, 403):  # the body is left out, as it may show part of the key
            return self._error(f"refused the key (status {status}). Set {EVAL_KEY_VARIABLE}.")
        if status < 400:
            return self._error("redirects, which is not followed. Give the new URL as url.")
        cure = "No score is given, as it would leave that row out."
        if status in (404, 405):
            cure = "Check model, and url's end, often /v1. Without --chat, it is sent plain text."
        elif status == 429:
            cure = "Lower concurrency."
        return self._error(f"gave status {status} for {where}: {_excerpt(body)}. {cure}")

    def _error(self, text: str) -> UsageError:
        return UsageError(f"{self._name} {text}")


def _parsed(body: JsonObject) -> ServerReply:
    choice = body["choices"][0]
    if choice["finish_reason"] not in ("stop", "length", "tool_calls"):
        raise ValueError("the server broke it off")
    message = choice["message"] if "message" in choice else {"content": choice["text"]}
    content = message.get("content") or ""
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": {key: call["function"][key] for key in ("name", "arguments")},
        }
        for call in message.get("tool_calls") or ()
    ]
    texts = [content, reasoning, *(x for call in calls for x in call["function"].values())]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("not text")
    tokens = int(body["usage"]["completion_tokens"])
    return ServerReply(content, reasoning, calls, choice["finish_reason"] == "length", tokens)


def _excerpt(body: str) -> str:
    """Return the start of a server's answer, which may repeat the request, without its keys."""
    return one_line(masked(body[:_READ_CHARACTERS]), 300)
