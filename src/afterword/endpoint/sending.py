"""Send a reply or an error, for as long as its client stays."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any, TypeVar

import pydantic
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from afterword.chat.messages import Json
from afterword.endpoint import anthropic_writer
from afterword.endpoint.calls import Refusal, Reply, Stream, given_up
from afterword.endpoint.writer import Writer
from afterword.errors import UsageError

log = logging.getLogger(__name__)

T = TypeVar("T")
REFUSALS = Refusal, UsageError, pydantic.ValidationError, HTTPException, ClientDisconnect
_SERVED = (
    "POST /v1/chat/completions, /v1/completions, /v1/responses and /v1/messages, and GET /v1/models"
)


class EventStream(StreamingResponse):
    """Sends each piece as it comes. If the client leaves, the sampling is given up at once."""

    media_type = "text/event-stream"

    def __init__(self, request: Request, writer: Writer, stream: Stream) -> None:
        self._request = request
        self._texts = _written(request, writer, stream)
        super().__init__(self._texts, headers={"cache-control": "no-cache"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await while_connected(self._request, self._send_all(send))

    async def _send_all(self, send: Send) -> None:
        async with aclosing(self._texts):
            await self.stream_response(send)


async def _written(request: Request, writer: Writer, stream: Stream) -> AsyncGenerator[str, None]:
    try:
        with failures_as_refusals():
            yield "".join(writer.opening(stream.prompt_tokens))
            async with aclosing(stream.events) as events:
                async for each in events:
                    if isinstance(each, Reply):
                        yield "".join(writer.closing(each))
                    else:
                        yield "".join(writer.piece(each))
    except (Refusal, UsageError) as error:
        yield writer.failure(_error_body(request, error))


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Wait for some work, and cancel it if the client disconnects."""
    reply, disconnect = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    either: list[asyncio.Future[Any]] = [reply, disconnect]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if disconnect.done():
            raise ClientDisconnect
        if reply.cancelled():
            raise given_up()
        return reply.result()
    finally:
        reply.cancel()
        disconnect.cancel()


@contextmanager
def failures_as_refusals() -> Iterator[None]:
    """Log a failure of the server's own, and tell the client no more than its type."""
    try:
        yield
    except REFUSALS:
        raise
    except Exception as error:
        log.exception("A call failed.")
        raise Refusal(f"The server failed: {type(error).__name__}.", status=500) from None


async def refused(request: Request, error: Exception) -> Response:
    return as_json(_error_body(request, error), _status(error))


def as_json(value: Json, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")


def _status(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return error.status if isinstance(error, Refusal) else 400


def _error_body(request: Request, error: Exception) -> Json:
    message, parameter = str(error), None
    if isinstance(error, pydantic.ValidationError):
        first = error.errors()[0]
        parameter = ".".join(map(str, first["loc"]))
        found = "" if first["type"] == "missing" else f"; found {first['input']!r:.60}"
        message = f"{parameter or 'The request'}: {first['msg']}{found}."
    elif isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path} is not served. These are: {_SERVED}."
    if "/v1/messages" in request.url.path:
        return anthropic_writer.error_body(_status(error), message)
    kind = "server_error" if _status(error) >= 500 else "invalid_request_error"
    code = error.code if isinstance(error, Refusal) else None
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}
