"""The protocol of `POST /v1/chat/completions`."""

import json
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, Field, PositiveInt

from afterword.chat.messages import Json, Message
from afterword.endpoint.calls import Body, Call, Format, Refusal, Reply


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    name: str | None = None
    tool_calls: list[Json] | None = None
    function_call: Json | None = None
    tool_call_id: str | None = None


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = {}


class ChatCompletion(Body):
    messages: list[_Message] = Field(min_length=1)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    reasoning_effort: str | None = None
    response_format: _ResponseFormat = _ResponseFormat()
    stream_options: Json = {}
    n: PositiveInt = 1
    modalities: list[Literal["text"]] = []

    def call(self, conversations: dict[str, list[Message]]) -> Call:
        if self.n > 1:
            raise Refusal(f"n is {self.n}, and only 1 is supported. Send {self.n} requests.")
        form = self.response_format
        return self._call(
            [message.model_dump() for message in self.messages],
            Format.model_validate(form.json_schema | {"type": form.type}),
            self.max_completion_tokens or self.max_tokens,
            self.reasoning_effort,
        )

    def response(self, reply: Reply, model: str, conversations: dict[str, list[Message]]) -> Json:
        message = {"role": "assistant", "content": reply.message.get("content", "")}
        finish = "length" if reply.is_cut_off else "stop"
        if reasoning := reply.message.get("reasoning_content"):
            message["reasoning_content"] = reasoning
        calls = [{"id": i, "type": "function", "function": x} for i, x in reply.tool_calls]
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
            finish = finish if reply.is_cut_off else "tool_calls"
        return {
            "id": f"chatcmpl-{reply.id}",
            "object": "chat.completion",
            "created": reply.created,
            "model": model,
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": reply.prompt_tokens,
                "completion_tokens": reply.completion_tokens,
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def events(self, response: Json) -> Iterator[str]:
        """Write a finished response as server-sent events."""
        (choice,) = response["choices"]
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        ]
        if self.stream_options.get("include_usage"):
            chunks.append({"choices": [], "usage": response["usage"]})
        shared = response | {"object": "chat.completion.chunk", "usage": None}
        yield from (f"data: {json.dumps(shared | chunk)}\n\n" for chunk in chunks)
        yield "data: [DONE]\n\n"
