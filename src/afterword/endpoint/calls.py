"""A call of the model and its reply, in the one form that both of OpenAI's protocols map to."""

import json
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from afterword.data.messages import Message, normalised

Json = dict[str, Any]


class Refusal(Exception):
    """An error that the client is sent, in OpenAI's shape."""

    def __init__(self, message: str, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status


@dataclass(frozen=True, kw_only=True)
class Call:
    messages: list[Message]  # normalised
    tools: list[Json]  # as Chat Completions writes them
    required_tool: str | None  # a tool's name; "" for any tool; None if the model may choose
    max_tokens: int | None
    stop: tuple[str, ...]
    temperature: float | None
    top_p: float | None
    seed: int | None
    digest: bytes = b""  # of the request's body
    is_first_attempt: bool = False  # the client says that it is not a retry


@dataclass(frozen=True)
class Reply:
    message: Message  # normalised
    is_cut_off: bool
    prompt_tokens: int
    completion_tokens: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def tool_calls(self) -> list[tuple[str, Json]]:
        """Each call's id, and its function with the arguments as JSON text."""
        return [
            (call["id"], call["function"] | {"arguments": _text(call["function"]["arguments"])})
            for call in self.message.get("tool_calls", ())
        ]


# An answer is cancelled if its client disconnects. What it returns is called only if the reply
# will be sent, so that one which nobody saw is never kept.
Deliver = Callable[[], Reply]
Answer = Callable[[Call], Awaitable[Deliver]]


class Function(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None


class Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = Field(default={}, alias="schema")


class Body(BaseModel):
    """The fields that the protocols share. Unknown ones are ignored, as clients send many."""

    model_config = ConfigDict(allow_inf_nan=False)

    stream: bool = False
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    seed: NonNegativeInt | None = None

    def _call(
        self, messages: list[Message], form: Format, limit: int | None, stop: tuple[str, ...] = ()
    ) -> Call:
        functions = list(map(_function, self.tools))
        tools = [
            {"type": "function", "function": x.model_dump(exclude_none=True)} for x in functions
        ]
        required = "" if self.tool_choice == "required" else None
        if isinstance(self.tool_choice, dict):
            required = _function(self.tool_choice).name
        if required is not None and not any(required in ("", x.name) for x in functions):
            raise Refusal("tool_choice requires a tool that is not among tools.")
        return Call(
            messages=_with_system(normalised(messages, "The request"), _instruction(form)),
            tools=[] if self.tool_choice == "none" else tools,
            required_tool=required,
            max_tokens=limit,
            stop=stop,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=self.seed,
        )


def _function(tool: Json) -> Function:
    if (kind := tool.get("type", "function")) != "function":
        raise Refusal(f"Only tools of the type 'function' are supported; found {kind!r:.40}.")
    return Function.model_validate(tool.get("function", tool))


def _instruction(form: Format) -> str:
    """Ask for typed output in words. Masking logits would sample from another policy."""
    if form.type == "json_schema":
        return f"Answer with JSON alone, which follows this schema: {_text(form.json_schema)}"
    return "Answer with a JSON object alone." if form.type == "json_object" else ""


def _with_system(messages: list[Message], instruction: str) -> list[Message]:
    """Join the opening system messages and `instruction` into one, which any template takes."""
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    count = next((n for n, m in enumerate(messages) if m["role"] != "system"), len(messages))
    texts = filter(None, [*(m.get("content") for m in messages[:count]), instruction])
    system = [{"role": "system", "content": "\n\n".join(texts)}] if count or instruction else []
    return system + messages[count:]


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
