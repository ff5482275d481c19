"""Serve both protocols over HTTP, from a thread of its own."""

import asyncio
import hashlib
import ipaddress
import json
import logging
import re
import socket
import threading
from collections.abc import Awaitable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pydantic
import pydantic_core
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from afterword.chat.limits import MAX_BODY_BYTES, MAX_VALUES, check_shape
from afterword.chat.messages import Json, Message
from afterword.endpoint import chat_completions, responses
from afterword.endpoint.calls import Answerer, Call, Deliver, Refusal, check_count
from afterword.errors import UsageError

log = logging.getLogger(__name__)

_MOST_WARNINGS = 32  # of unknown fields
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.S)  # of JSON

_Body = chat_completions.ChatCompletion | responses.Response
_Protocol = type[_Body]
_REFUSALS = Refusal, UsageError, pydantic.ValidationError, HTTPException, ClientDisconnect


@dataclass
class _Client:
    answer: Answerer
    conversations: dict[str, list[Message]] = field(default_factory=dict)  # by response id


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
        protocols: dict[str, _Protocol] = {
            "/v1/chat/completions": chat_completions.ChatCompletion,
            "/v1/responses": responses.Response,
        }
        routes = [Route(k, partial(self._post, x), methods=["POST"]) for k, x in protocols.items()]
        routes += [Route(x, self._models) for x in ("/v1/models", "/v1/models/{name:path}")]
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(_REFUSALS, _refused))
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
        key = request.headers.get("authorization", "").partition(" ")[2]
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
        return _json(model if request.path_params else {"object": "list", "data": [model]})

    async def _post(self, protocol: _Protocol, request: Request) -> Response:
        try:
            return await self._answer(protocol, request)
        except _REFUSALS:
            raise
        except Exception as error:
            log.exception("A call failed.")
            raise Refusal(f"The server failed: {type(error).__name__}.", status=500) from None

    async def _answer(self, protocol: _Protocol, request: Request) -> Response:
        client = self._client(request)
        # One loop serves all calls, so work that grows with a request is done in a thread.
        body, call = await asyncio.to_thread(_understood, protocol, await _read(request), client)
        call = replace(call, is_first_attempt=request.headers.get("x-stainless-retry-count") == "0")
        self._warn_of(body.unknown_fields)
        deliver = await _while_connected(request, client.answer(call))
        response = body.response(deliver(), self.model, client.conversations)
        if body.stream:
            return Response("".join(body.events(response)), media_type="text/event-stream")
        return _json(response)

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


def _understood(protocol: _Protocol, content: bytes, client: _Client) -> tuple[_Body, Call]:
    body = protocol.model_validate(_parsed(content))
    return body, replace(body.call(client.conversations), digest=hashlib.sha256(content).digest())


def _hashed(key: str | None) -> bytes | None:
    """Hash a key, so that the time of looking it up says nothing about the right one."""
    return None if key is None else hashlib.sha256(key.encode()).digest()


async def _read(request: Request) -> bytes:
    refusal = Refusal(f"The body is over {MAX_BODY_BYTES:,} bytes.", "request_too_large", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise refusal
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise refusal
    return bytes(content)


def _parsed(content: bytes) -> Json:
    """Parse a body, without its nulls. This parser refuses deep nesting and lone surrogates."""
    # Parsing millions of tiny lists would hold every thread up for seconds.
    if sum(map(_STRING.sub(b"", content).count, (b",", b"[", b"{"))) > 2 * MAX_VALUES:
        raise Refusal(f"The body has over {MAX_VALUES:,} values.")
    try:
        body = pydantic_core.from_json(content, allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise Refusal("The body must be a JSON object.")
    check_count(body.get("messages", body.get("input")))
    try:
        check_shape(body, "The body")
    except ValueError as error:
        raise Refusal(f"{error}.") from None
    return {name: value for name, value in body.items() if value is not None}


async def _while_connected(request: Request, answer: Awaitable[Deliver]) -> Deliver:
    """Await an answer, and cancel it if the client disconnects first."""
    reply, disconnect = asyncio.ensure_future(answer), asyncio.ensure_future(request.receive())
    either: list[asyncio.Future[Any]] = [reply, disconnect]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if disconnect.done():
            raise ClientDisconnect
        if reply.cancelled():
            cause = "its rollout has ended, or the model failed; the server's log says how"
            raise Refusal(f"The call was given up: {cause}.", status=500)
        return reply.result()
    finally:
        reply.cancel()
        disconnect.cancel()


async def _refused(request: Request, error: Exception) -> Response:
    message, parameter = str(error), None
    if isinstance(error, pydantic.ValidationError):
        first = error.errors()[0]
        parameter = ".".join(map(str, first["loc"]))
        found = "" if first["type"] == "missing" else f"; found {first['input']!r:.60}"
        message = f"{parameter or 'The request'}: {first['msg']}{found}."
    elif isinstance(error, HTTPException):
        known = "POST /v1/chat/completions, POST /v1/responses and GET /v1/models"
        message = f"{request.method} {request.url.path} is not served. These are: {known}."
    status = getattr(error, "status", getattr(error, "status_code", 400))
    kind = "server_error" if status >= 500 else "invalid_request_error"
    fields = {"message": message, "type": kind, "param": parameter}
    return _json({"error": fields | {"code": getattr(error, "code", None)}}, status)


def _json(value: Json, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")
