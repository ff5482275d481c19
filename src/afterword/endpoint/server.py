"""Serve the protocols over HTTP, from a thread of its own."""

import asyncio
import hashlib
import ipaddress
import logging
import re
import socket
import threading
from dataclasses import dataclass, field, replace
from functools import partial

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from afterword.endpoint import responses
from afterword.endpoint.anthropic_messages import AnthropicMessage
from afterword.endpoint.body import Body, Conversations
from afterword.endpoint.calls import Answerer, Call, Refusal, Stream
from afterword.endpoint.chat_completions import ChatCompletion
from afterword.endpoint.completions import Completion
from afterword.endpoint.reading import parsed, read_body
from afterword.endpoint.sending import (
    REFUSALS,
    EventStream,
    as_json,
    failures_as_refusals,
    refused,
    while_connected,
)
from afterword.errors import UsageError

log = logging.getLogger(__name__)

_MOST_WARNINGS = 32  # of unknown fields
_ROUTES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": responses.Response,
    "/v1/messages": AnthropicMessage,
    # Anthropic's client adds /v1 to its base URL, and OpenAI's expects it there already.
    "/v1/v1/messages": AnthropicMessage,
}


@dataclass
class _Client:
    answer: Answerer
    conversations: Conversations = field(default_factory=dict)


class Endpoint:
    """A running server, which hands each call to the function that its key was admitted with."""

    def __init__(self, model: str, host: str = "127.0.0.1", port: int = 0) -> None:
        self.model = model
        self._clients: dict[bytes | None, _Client] = {}
        self._unknown_fields: set[str] = set()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family, backlog=2048)
        except OSError as error:
            raise UsageError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
        # Connections inherit it. Without, a reply's body waits 40 ms behind its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name = f"[{host}]" if ":" in host else host
        self.url = f"http://{name}:{listener.getsockname()[1]}/v1"
        routes = [Route(k, partial(self._post, x), methods=["POST"]) for k, x in _ROUTES.items()]
        routes += [Route(x, self._models) for x in ("/v1/models", "/v1/models/{name:path}")]
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(REFUSALS, refused))
        config = uvicorn.Config(
            app,
            http="h11",  # the same everywhere, whichever of uvicorn's extras are installed
            loop="asyncio",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=30,  # longer than clients keep a connection, so none is cut in use
            timeout_graceful_shutdown=1,
        )
        self._server, self._listener = uvicorn.Server(config), listener
        self._thread = threading.Thread(
            None, self._server.run, "endpoint", ([listener],), daemon=True
        )
        self._thread.start()

    def admit(self, key: str | None, answer: Answerer) -> None:
        """Answer the calls that carry `key`. None admits calls with any key, or with none."""
        self._clients[_hashed(key)] = _Client(answer)

    def expire(self, key: str) -> None:
        del self._clients[_hashed(key)]

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()
        self._listener.close()

    def _client(self, request: Request) -> _Client:
        bearer = request.headers.get("authorization", "").partition(" ")[2]
        for key in (bearer, request.headers.get("x-api-key", "")):
            client = self._clients.get(_hashed(key))
            if client:
                return client
        # Any web page can post to loopback, but a browser then names the page's origin.
        client = None if "origin" in request.headers else self._clients.get(None)
        if client is None:
            raise Refusal("The API key is wrong or has expired.", "invalid_api_key", 401)
        # A page whose name was pointed at loopback may send no origin, but it sends that name.
        host = re.sub(r":\d+\Z", "", request.headers.get("host", "")).strip("[]")
        if not is_loopback(host):
            raise Refusal(
                "The Host header does not name this machine. Call 127.0.0.1 or localhost, or start "
                "the server with --api-key.",
                "invalid_host",
                403,
            )
        return client

    async def _models(self, request: Request) -> Response:
        self._client(request)
        model = {"id": self.model, "object": "model", "created": 0, "owned_by": "afterword"}
        return as_json(model if request.path_params else {"object": "list", "data": [model]})

    async def _post(self, protocol: type[Body], request: Request) -> Response:
        with failures_as_refusals():
            return await self._answer(protocol, request)

    async def _answer(self, protocol: type[Body], request: Request) -> Response:
        client = self._client(request)
        content = await read_body(request)
        # One loop serves all calls, so work that grows with a request is done in a thread.
        body, call = await asyncio.to_thread(_understood, protocol, content, client)
        call = replace(call, is_first_attempt=request.headers.get("x-stainless-retry-count") == "0")
        self._warn_of(body.unknown_fields)
        answer = await while_connected(request, client.answer(call))
        writer = body.writer(self.model, client.conversations)
        if isinstance(answer, Stream):
            return EventStream(request, writer, answer)
        if call.is_streamed:
            return Response("".join(writer.events(answer())), media_type=EventStream.media_type)
        return as_json(writer.response(answer()))

    def _warn_of(self, fields: set[str]) -> None:
        room = _MOST_WARNINGS - len(self._unknown_fields)
        for name in sorted({name[:60] for name in fields} - self._unknown_fields)[:room]:
            self._unknown_fields.add(name)
            log.warning("A call has the field %r, which is unknown and has no effect.", name)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _understood(protocol: type[Body], content: bytes, client: _Client) -> tuple[Body, Call]:
    body = protocol.model_validate(parsed(content))
    return body, replace(body.call(client.conversations), digest=hashlib.sha256(content).digest())


def _hashed(key: str | None) -> bytes | None:
    """Hash a key, so that the time of looking it up says nothing about the right one."""
    return None if key is None else hashlib.sha256(key.encode()).digest()
