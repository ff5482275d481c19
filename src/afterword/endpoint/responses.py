"""The protocol of `POST /v1/responses`."""

import json
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, Field, PositiveInt

from afterword.chat.messages import Json, Message
from afterword.endpoint.calls import Body, Call, Format, Refusal, Reply

KEPT_RESPONSES = 1000  # for each key, for previous_response_id


class _Item(BaseModel):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Json] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Json] | None = None


class _Text(BaseModel):
    format: Format = Format()


class _Reasoning(BaseModel):
    effort: str | None = None


class Response(Body):
    input: str | list[Json] = Field(min_length=1)
    instructions: str = ""
    max_output_tokens: PositiveInt | None = None
    text: _Text = _Text()
    previous_response_id: str | None = None
    reasoning: _Reasoning = _Reasoning()
    _chat: list[Message] = []  # as `call` read it, without the instructions

    def call(self, conversations: dict[str, list[Message]]) -> Call:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        self._chat = self._messages(conversations)
        limit, effort = self.max_output_tokens, self.reasoning.effort
        return self._call(system + self._chat, self.text.format, limit, effort)

    def response(self, reply: Reply, model: str, conversations: dict[str, list[Message]]) -> Json:
        name = f"resp_{reply.id}"
        conversations[name] = [*self._chat, reply.message]
        if len(conversations) > KEPT_RESPONSES:
            del conversations[next(iter(conversations))]
        return {
            "id": name,
            "object": "response",
            "created_at": reply.created,
            "model": model,
            "status": "incomplete" if reply.is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if reply.is_cut_off else None,
            "output": list(_output(reply)),
            "parallel_tool_calls": self.parallel_tool_calls,
            "tool_choice": self.tool_choice,
            "tools": self.tools,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def events(self, response: Json) -> Iterator[str]:
        """Write a finished response as server-sent events."""
        begun: Json = response | {"status": "in_progress", "output": [], "usage": None}
        events = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(response["output"]):
            place = {"output_index": index, "item_id": item["id"]}
            events += [(kind, place | fields) for kind, fields in _item_events(item)]
        events.append((response["status"], {"response": response}))
        for number, (kind, fields) in enumerate(events):
            event = {"type": f"response.{kind}", "sequence_number": number, **fields}
            yield f"event: response.{kind}\ndata: {json.dumps(event)}\n\n"

    def _messages(self, conversations: dict[str, list[Message]]) -> list[Message]:
        previous = self.previous_response_id
        messages = list(conversations.get(previous or "", ()))
        if previous and not messages:
            message = f"previous_response_id {previous!r:.60} is not a recent response to this key."
            raise Refusal(message, "previous_response_not_found")
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            _append(messages, _Item.model_validate(item))
        return messages


def _append(messages: list[Message], item: _Item) -> None:
    """Add an item to a chat. A reply's reasoning, text and calls are items of their own."""
    if item.type == "function_call_output":
        messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        return
    if item.type == "message" and item.role != "assistant":
        if item.role is None:
            raise Refusal("A message in input has no role.")
        messages.append({"role": item.role, "content": item.content})
        return
    last = messages[-1] if messages else {}
    goes_on = last.get("role") == "assistant" and (
        item.type == "function_call" or not last.get("content")
    )
    reply: Message = dict(messages.pop()) if goes_on else {"role": "assistant"}
    if item.type == "function_call":
        call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
        reply["tool_calls"] = [*reply.get("tool_calls", ()), call]
    elif item.type == "message":
        reply["content"] = item.content
    elif isinstance(item.content, list):
        reply["reasoning_content"] = "".join(str(part.get("text", "")) for part in item.content)
    messages.append(reply)


def _output(reply: Reply) -> Iterator[Json]:
    done = {"status": "incomplete" if reply.is_cut_off else "completed"}
    if reasoning := reply.message.get("reasoning_content"):
        parts = [{"type": "reasoning_text", "text": reasoning}]
        yield {"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": parts}
    text = reply.message.get("content", "")
    if text or not reply.tool_calls:
        parts = [{"type": "output_text", "text": text, "annotations": []}]
        message = {"role": "assistant", "content": parts}
        yield {"type": "message", "id": f"msg_{reply.id}", **message, **done}
    for call_id, function in reply.tool_calls:
        call = {"call_id": call_id, **function, "status": "completed"}
        yield {"type": "function_call", "id": f"fc_{call_id}", **call}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    is_call = item["type"] == "function_call"
    empty: Json = {"arguments": ""} if is_call else {"content": []}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    if is_call:
        yield "function_call_arguments.delta", {"delta": item["arguments"]}
        yield "function_call_arguments.done", {key: item[key] for key in ("name", "arguments")}
    for part in item.get("content", ()):
        place: Json = {"content_index": 0, "logprobs": []}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"]}
        yield f"{part['type']}.done", place | {"text": part["text"]}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
