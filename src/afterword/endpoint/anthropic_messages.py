"""Anthropic's protocol of `POST /v1/messages`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from afterword.chat.messages import Json, Message
from afterword.endpoint.anthropic_writer import MessageWriter
from afterword.endpoint.body import ChatBody, Conversations, Format, Function, Stops
from afterword.endpoint.calls import Call, Refusal, as_text

_IN_BLOCKS = BeforeValidator(lambda x: [{"type": "text", "text": x}] if isinstance(x, str) else x)


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Image(BaseModel):
    type: Literal["image"]
    source: Json


class _Thinking(BaseModel):
    type: Literal["thinking"]
    thinking: str


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_Text | _Image] | None, _IN_BLOCKS] = None
    is_error: bool | None = None


_Block = Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Block], _IN_BLOCKS]


class _Tool(BaseModel):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] | None = None
    strict: bool | None = None


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: PositiveInt | None = None


class _OutputConfig(BaseModel):
    effort: str | None = None
    format: Format | None = None


class AnthropicMessage(ChatBody):
    messages: list[_Message] = Field(min_length=1)
    max_tokens: PositiveInt
    system: Annotated[list[_Text], _IN_BLOCKS] = []
    stop_sequences: Stops = []
    tool_choice: Json = {"type": "auto"}
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: Format | None = None  # where earlier clients put the format

    def call(self, conversations: Conversations) -> Call:
        messages = [{"role": "system", "content": block.text} for block in self.system]
        for message in self.messages:
            is_reply = message.role == "assistant"
            messages += [_reply(message)] if is_reply else _said(message)
        hints: Json = {"reasoning_effort": self.output_config.effort}
        if self.thinking:
            hints["enable_thinking"] = self._shows_thinking
        form = self.output_config.format or self.output_format or Format()
        call = self._chat_call(messages, form, self.max_tokens, hints)
        is_single = _ToolChoice.model_validate(self.tool_choice).disable_parallel_tool_use
        return replace(
            call,
            stop=(*call.stop, *self.stop_sequences),
            is_single_call=call.is_single_call or bool(is_single),
            max_thinking_tokens=self.thinking.budget_tokens if self.thinking else None,
        )

    def writer(self, model: str, conversations: Conversations) -> MessageWriter:
        return MessageWriter(model, self._shows_thinking)

    @property
    def _shows_thinking(self) -> bool:
        """A program that did not ask for thinking takes the first block to be the answer."""
        return self.thinking is not None and self.thinking.type != "disabled"

    def _choice(self) -> str | Json:
        choice = _ToolChoice.model_validate(self.tool_choice)
        if choice.type == "tool":
            return {"name": choice.name}
        return "required" if choice.type == "any" else choice.type

    def _function(self, tool: Json) -> Function:
        given = _Tool.model_validate(tool)
        description = given.description
        if given.input_examples:
            description = f"{description or ''}\nExamples: {as_text(given.input_examples)}".strip()
        return Function(
            name=given.name,
            description=description,
            parameters=given.input_schema,
            strict=given.strict,
        )


def _reply(message: _Message) -> Message:
    reply: Message = {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}
    for block in message.content:
        if isinstance(block, _Text):
            reply["content"] += block.text
        elif isinstance(block, _Thinking):
            reply["reasoning_content"] += block.thinking
        elif isinstance(block, _ToolUse):
            function = {"name": block.name, "arguments": block.input}
            reply["tool_calls"].append({"id": block.id, "function": function})
        else:
            raise Refusal(f"A {block.type} belongs in a user's message, not the assistant's.")
    return reply


def _said(message: _Message) -> Iterator[Message]:
    """Split a user's message into one for each tool's result, and one for its text."""
    own: list[_Text | _Image] = []
    for block in message.content:
        if isinstance(block, _Text | _Image):
            own.append(block)
        elif isinstance(block, _ToolResult):
            # No chat template has a place for the flag.
            content = _parts(block.content or [], "Error: " if block.is_error else "")
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
        else:
            raise Refusal(f"A {block.type} block belongs in the assistant's message.")
    if own or not message.content:
        yield {"role": message.role, "content": _parts(own)}


def _parts(blocks: list[_Text | _Image], opening: str = "") -> list[Json]:
    """Write blocks as parts, with a line break between two texts."""
    parts = [{"type": "text", "text": opening}]
    for before, block in zip([None, *blocks], blocks, strict=False):
        if isinstance(before, _Text) and isinstance(block, _Text):
            parts.append({"type": "text", "text": "\n"})
        parts.append(block.model_dump())
    return parts
