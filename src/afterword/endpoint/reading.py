"""Read a request's body, and refuse one that is past a limit before it costs much."""

import re

import pydantic_core
from starlette.requests import Request

from afterword.chat.limits import MAX_BODY_BYTES, MAX_VALUES, check_shape
from afterword.chat.messages import Json
from afterword.endpoint.body import check_count
from afterword.endpoint.calls import Refusal

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.S)  # of JSON


async def read_body(request: Request) -> bytes:
    refusal = Refusal(f"The body is over {MAX_BODY_BYTES:,} bytes.", "request_too_large", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise refusal
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise refusal
    return bytes(content)


def parsed(content: bytes) -> Json:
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
