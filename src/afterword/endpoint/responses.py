"""The protocol of `POST /v1/responses`."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, Field, PositiveInt

from afterword.chat.messages import Json, Message
from afterword.endpoint.body import ChatBody, Conversations, Format, TopLogprobs
from afterword.endpoint.calls import Call, Refusal
from afterword.endpoint.response_writer import ResponseWriter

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
    verbosity: str | None = None


class _Reasoning(BaseModel):
    effort: str | None = None


class Response(ChatBody):
    input: str | list[Json] = Field(min_length=1)
    instructions: str = ""
    max_output_tokens: PositiveInt | None = None
    text: _Text = _Text()
    previous_response_id: str | None = None
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = []
    top_logprobs: TopLogprobs = 0
    _chat: list[Message] = []  # as `call` read it, without the instructions

    def call(self, conversations: Conversations) -> Call:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        self._chat = self._messages(conversations)
        hints = {"reasoning_effort": self.reasoning.effort, "verbosity": self.text.verbosity}
        call = self._chat_call(system + self._chat, self.text.format, self.max_output_tokens, hints)
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return replace(call, top_logprobs=self.top_logprobs if has_logprobs else None)

    def writer(self, model: str, conversations: Conversations) -> ResponseWriter:
        def keep(name: str, reply: Message) -> None:
            conversations[name] = [*self._chat, reply]
            if len(conversations) > KEPT_RESPONSES:
                del conversations[next(iter(conversations))]

        asked = self.model_dump(include={"parallel_tool_calls", "tool_choice", "tools"})
        return ResponseWriter(model, asked, keep)

    def _messages(self, conversations: Conversations) -> list[Message]:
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
