"""The HTTP routes of one vLLM server, and what their failures mean."""

import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx2
import pydantic_core

from afterword._support.terminal import one_line
from afterword.chat.codec import Ids
from afterword.errors import UsageError
from afterword.settings.server import KEY_VARIABLE

Json = dict[str, Any]

GENERATE = "/inference/v1/generate"
_CONNECT_SECONDS = 10.0
_DEV_MODE = "Start vLLM 0.35 or later, with VLLM_SERVER_DEV_MODE=1 in its environment."
_SHARED = "It must see --out at the same path, and serve the model that is being trained."


class Unavailable(Exception):
    """The server cannot answer just now. Another one may, or this one later."""


class Refused(Exception):
    """The server answered a request with an error."""

    def __init__(self, route: str, status: int, body: str) -> None:
        super().__init__(f"answered {route} with status {status}, {one_line(body, 400)}")
        self.status, self.body = status, body


class Choice(NamedTuple):
    """One sampled completion. Each list has an entry for each token."""

    ids: list[int]
    logprobs: list[float]
    top: list[list[tuple[int, float]]]  # ids and log-probs, likeliest first, with the drawn one
    labels: list[str]  # what the server called its weights
    has_stopped: bool  # at a stop token or string, and not at a limit
    prefilled: int

    def then(self, rest: "Choice") -> "Choice":
        """Join this to the completion that was sampled after it."""
        return Choice(
            self.ids + rest.ids,
            self.logprobs + rest.logprobs,
            self.top + rest.top,
            self.labels + rest.labels,
            rest.has_stopped,
            self.prefilled + rest.prefilled,
        )


class VLLMClient:
    """A client of one server. Its methods raise `Unavailable`, or a `UsageError` with the cure."""

    def __init__(self, url: str, seconds: float) -> None:
        self.url, self.seconds = url, seconds
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):  # the client would print it
            raise UsageError(f"{KEY_VARIABLE} has a character that no key has. Set it again.")
        # Each call has a client of its own, as a shared pool scans all its connections for each.
        self._client = partial(
            httpx2.AsyncClient,
            base_url=url,
            headers={"connection": "close"} | ({"authorization": f"Bearer {key}"} if key else {}),
            trust_env=False,  # a proxy to the internet cannot reach a private network
            # Loading certificates is slow.
            verify=httpx2.create_ssl_context(verify=urlsplit(url).scheme == "https"),
        )

    def error(self, text: str) -> UsageError:
        return UsageError(f"The server at {self.url} {text}")

    async def generate(
        self, ids: Ids, parameters: Json, adapter: str | None, is_urgent: bool = False
    ) -> Choice:
        """Sample one completion. Only an urgent one has a time limit: others may queue for long."""
        body: Json = {"token_ids": ids, "sampling_params": parameters, "model": adapter}
        body["priority"] = -1 if is_urgent else 0
        try:
            reply = await self._call("POST", GENERATE, body, is_timed=is_urgent)
        except Refused as refusal:
            if refusal.status >= 500 or (refusal.status == 404 and adapter):  # it has restarted
                raise Unavailable(str(refusal)) from None
            raise self.error(f"{refusal}. {_cure(refusal, parameters)}") from None
        try:
            return _choice(reply)
        except (LookupError, TypeError, ValueError):
            raise self.error(f"left out ids, log-probs or versions. {_DEV_MODE}") from None

    async def decode(self, ids: list[int]) -> str:
        cure = "Start it with the --tokenizer of the model that is being trained."
        return (await self._control("POST", "/detokenize", {"tokens": ids}, cure))["prompt"]

    async def context_length(self) -> int:
        return (await self._control("GET", "/v1/models"))["data"][0]["max_model_len"]

    async def label(self) -> str:
        """Return the name that was last given to its weights. A restart forgets it."""
        return (await self._control("GET", "/weight_info"))["weight_version"]

    async def set_label(self, label: str) -> None:
        await self._control("POST", "/update_weight_version", {"new_version": label})

    async def pause(self, mode: str) -> None:
        """Freeze its requests with `keep`, or end them with `abort`. Both empty the KV cache."""
        await self._control("POST", f"/pause?mode={mode}&clear_cache=true")

    async def resume(self) -> None:
        await self._control("POST", "/resume")

    async def reload(self, folder: Path) -> None:
        """Replace all the weights of a paused server, and forget the old ones' keys and values."""
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        cure = f"It could not load {folder}. {_SHARED} Restart it, as it will not survive this."
        await self._control("POST", "/collective_rpc", body, cure)
        if not (await self._control("POST", "/reset_prefix_cache"))["success"]:
            raise Unavailable("could not empty its prefix cache")

    async def adapters(self) -> list[str]:
        return [x["id"] for x in (await self._control("GET", "/v1/models"))["data"] if x["parent"]]

    async def load_adapter(self, name: str, folder: Path, rank: int) -> None:
        cure = (
            f"It could not load the adapter {folder}. {_SHARED} Start it with --enable-lora, a "
            f"--max-lora-rank of at least {rank}, and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
        )
        body = {"lora_name": name, "lora_path": str(folder)}
        await self._control("POST", "/v1/load_lora_adapter", body, cure)

    async def unload_adapter(self, name: str) -> None:
        try:
            await self._call("POST", "/v1/unload_lora_adapter", {"lora_name": name})
        except Refused as refusal:  # it has restarted since it listed this one
            raise Unavailable(str(refusal)) from None

    async def _control(
        self, method: str, route: str, body: Json | None = None, cure: str = _DEV_MODE
    ) -> Any:
        """Call a route. An error is the user's to mend only if the server itself is well."""
        try:
            return await self._call(method, route, body)
        except Refused as refusal:
            if refusal.status > 500 or (refusal.status == 500 and not await self._is_healthy()):
                raise Unavailable(str(refusal)) from None
            raise self.error(f"{refusal}. {cure}") from None

    async def _is_healthy(self) -> bool:
        try:
            await self._call("GET", "/health")
        except Refused:
            return False
        return True

    async def _call(
        self, method: str, route: str, body: Json | None = None, is_timed: bool = True
    ) -> Any:
        connect = min(_CONNECT_SECONDS, self.seconds)
        timeout = httpx2.Timeout(self.seconds if is_timed else None, connect=connect)
        try:
            async with self._client(timeout=timeout) as client:
                response = await client.request(method, route, json=body)
        except httpx2.TimeoutException:
            raise Unavailable(f"did not answer {route} in time") from None
        except httpx2.ConnectError:
            raise Unavailable("cannot be reached") from None
        except httpx2.RequestError:
            raise Unavailable("broke the connection") from None
        if response.status_code == 401:
            raise self.error(f"refused the key. Set {KEY_VARIABLE} to its --api-key.")
        if response.status_code != 200:
            raise Refused(route, response.status_code, response.text)
        if "json" in response.headers.get("content-type", ""):
            return pydantic_core.from_json(response.content)
        if method == "GET" and route != "/health":
            raise self.error(f"did not answer {route} with JSON. {_DEV_MODE}")
        return None


def _choice(reply: Json) -> Choice:
    (choice,), usage = reply["choices"], reply["usage"]
    reason = choice["finish_reason"]
    if reason not in ("stop", "length"):  # the status is still 200
        raise Unavailable(f"ended a request with {reason!r}")
    ids, entries = choice["token_ids"], choice["logprobs"]["content"]
    labels = [x["version"] for x in choice["weight_versions"] for _ in range(x["start"], x["end"])]
    if not ids or [x["token_id"] for x in entries] != ids or len(labels) != len(ids):
        raise ValueError
    top = [
        sorted(((x["token_id"], x["logprob"]) for x in entry["top_logprobs"]), key=lambda x: -x[1])
        for entry in entries
    ]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    logprobs = [entry["logprob"] for entry in entries]
    return Choice(ids, logprobs, top, labels, reason == "stop", usage["prompt_tokens"] - cached)


def _cure(refusal: Refused, parameters: Json) -> str:
    if refusal.status != 400:
        return _DEV_MODE
    if "logprobs" in refusal.body:
        return f"Start it with --max-logprobs {parameters['logprobs']}."
    if "length" in refusal.body:
        return "Start it with a larger --max-model-len, or lower max_episode_tokens."
    return "It must serve the model that is being trained."
