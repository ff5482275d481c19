"""A call of the model and its reply, in the one form that both of OpenAI's protocols map to."""

import json
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from afterword.chat import limits
from afterword.chat.messages import Json, Message, normalised
from afterword.settings.types import OneOrMore

_Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_CHARACTERS)]
# Fields that change nothing in a reply, which clients send as a matter of course.
_WITHOUT_EFFECT = {
    "include",
    "metadata",
    "model",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "truncation",
    "user",
}
# Fields that ask for what no reply here has, each with what to do instead.
_UNSUPPORTED = {
    "audio": "Ask for text.",
    "background": "Wait for the response.",
    "conversation": "Send previous_response_id.",
    "functions": "Send them as tools.",
    "logprobs": "Leave it out.",
    "prompt": "Send the messages themselves.",
    "top_logprobs": "Leave it out.",
    "web_search_options": "Give the model a function that searches.",
} | dict.fromkeys(
    ("guided_choice", "guided_grammar", "guided_json", "guided_regex", "structured_outputs"),
    "Ask for the format in a message, and check the reply.",
)


class Refusal(Exception):
    """An error that the client is sent, in OpenAI's shape."""

    def __init__(self, message: str, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status


def too_long(cause: str) -> Refusal:
    code = "context_length_exceeded"  # which frameworks look for in the message too
    return Refusal(f"{cause} ({code}).", code)


class Penalties(BaseModel):
    """What a call may ask to be done to the logits, before its temperature applies."""

    model_config = ConfigDict(allow_inf_nan=False)

    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1, ge=0.01, le=100)
    min_p: float = Field(default=0, ge=0, le=1)
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=limits.MAX_BIASES
    )


@dataclass(frozen=True, kw_only=True)
class Call:
    messages: list[Message]  # normalised
    has_system: bool  # the client wrote a system message; one that asks for typed output is ours
    template_arguments: Json
    tools: list[Json]  # as Chat Completions writes them
    required_tool: str | None  # a tool's name; "" for any tool; None if the model may choose
    is_single_call: bool  # the reply ends with its first tool call
    max_tokens: int | None
    stop: tuple[str, ...]
    temperature: float | None
    top_p: float | None
    top_k: int | None  # 0 and -1 keep every token
    penalties: Penalties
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
Answerer = Callable[[Call], Awaitable[Deliver]]


class Function(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None


class Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = Field(default={}, alias="schema")


class Body(Penalties):
    """The fields that the protocols share. Unknown ones are let through, as clients send many."""

    model_config = ConfigDict(extra="allow")

    stream: bool = False
    tools: list[Json] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: NonNegativeInt | None = None
    stop: Annotated[list[_Stop], OneOrMore] = Field([], max_length=limits.MAX_STOPS)
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}

    @property
    def unknown_fields(self) -> set[str]:
        return (self.model_extra or {}).keys() - _WITHOUT_EFFECT - _UNSUPPORTED.keys()

    def _call(
        self, messages: list[Message], form: Format, limit: int | None, effort: str | None
    ) -> Call:
        for name, value in (self.model_extra or {}).items():
            if value and name in _UNSUPPORTED:
                raise Refusal(f"{name} is not supported. {_UNSUPPORTED[name]}")
        check_count(messages)
        functions = list(map(_function, self.tools))
        tools = [
            {"type": "function", "function": x.model_dump(exclude_none=True)} for x in functions
        ]
        required = "" if self.tool_choice == "required" else None
        if isinstance(self.tool_choice, dict):
            required = _function(self.tool_choice).name
        if required is not None and not any(required in ("", x.name) for x in functions):
            raise Refusal("tool_choice requires a tool that is not among tools.")
        if required == "" and len(functions) == 1:
            required = functions[0].name
        arguments: Json = {"reasoning_effort": effort} if effort else {}
        arguments |= {"enable_thinking": False} if effort == "none" else {}
        arguments |= {k: x for k, x in self.chat_template_kwargs.items() if x is not None}
        messages = _checked(messages)
        return Call(
            messages=with_instruction(messages, _instruction(form)),
            has_system=any(x["role"] in ("system", "developer") for x in messages),
            template_arguments=arguments,
            tools=[] if self.tool_choice == "none" else tools,
            required_tool=required,
            max_tokens=limit,
            is_single_call=not self.parallel_tool_calls,
            stop=tuple(self.stop),
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            penalties=Penalties(**self.model_dump(include=set(Penalties.model_fields))),
            seed=self.seed,
        )


def check_count(messages: object) -> None:
    if isinstance(messages, list) and len(messages) > limits.MAX_MESSAGES:
        raise too_long(
            f"The request has {len(messages):,} messages, and the most is {limits.MAX_MESSAGES:,}"
        )


def _checked(messages: list[Message]) -> list[Message]:
    """Normalise messages. Their calls' arguments came as text, so no limit has applied to them."""
    try:
        messages = normalised(messages, "The request")
        limits.check_shape(messages, "The chat")
    except RecursionError:
        raise Refusal(f"The chat is nested over {limits.MAX_NESTING} levels deep.") from None
    except ValueError as error:
        raise Refusal(f"{str(error).rstrip('.')}.") from None
    return messages


def _function(tool: Json) -> Function:
    kind = tool.get("type", "function")
    if kind != "function":
        raise Refusal(f"Only tools of the type 'function' are supported; found {kind!r:.40}.")
    return Function.model_validate(tool.get("function", tool))


def _instruction(form: Format) -> str:
    """Ask for typed output in words. Masking logits would sample from another policy."""
    if form.type == "json_schema":
        return f"Answer with JSON alone, which follows this schema: {_text(form.json_schema)}"
    return "Answer with a JSON object alone." if form.type == "json_object" else ""


def with_instruction(messages: list[Message], instruction: str = "") -> list[Message]:
    """Join the opening system messages and `instruction` into one, which any template takes."""
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    count = next((n for n, m in enumerate(messages) if m["role"] != "system"), len(messages))
    texts = filter(None, [*(m.get("content") for m in messages[:count]), instruction])
    system = [{"role": "system", "content": "\n\n".join(texts)}] if count or instruction else []
    return system + messages[count:]


def _text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
