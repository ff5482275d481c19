"""A call of the model and its reply, in the one form that every protocol maps to."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from afterword.chat import limits
from afterword.chat.messages import Json, Message


class Refusal(Exception):
    """An error that the client is sent."""

    def __init__(self, message: str, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status


def too_long(cause: str) -> Refusal:
    code = "context_length_exceeded"  # which frameworks look for in the message too
    return Refusal(f"{cause} ({code}).", code)


def given_up() -> Refusal:
    cause = "its rollout has ended, or the model failed; the server's log says how"
    return Refusal(f"The call was given up: {cause}.", status=500)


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
    """What a client asks for. It has either messages or prompts."""

    messages: list[Message] = field(default_factory=list)  # normalised
    prompts: Sequence[str | list[int]] = ()  # texts or ids, to be continued with no template
    echoes: bool = False  # each choice's text begins with its prompt
    # The client wrote a system message; one that asks for typed output is ours.
    has_system: bool = False
    template_arguments: Json = field(default_factory=dict)
    tools: list[Json] = field(default_factory=list)  # as Chat Completions writes them
    strict_tools: frozenset[str] = frozenset()  # the names of those whose schemas are enforced
    required_tool: str | None = None  # a tool's name; "" for any tool; None if the model may choose
    is_single_call: bool = False  # the reply ends with its first tool call
    schema: Json | None = None  # of the answer, if that must be JSON
    max_tokens: int | None
    max_thinking_tokens: int | None = None
    stop: tuple[str, ...]
    temperature: float | None
    top_p: float | None
    top_k: int | None  # 0 and -1 keep every token
    penalties: Penalties
    seed: int | None
    samples: int = 1  # for each prompt
    top_logprobs: int | None = None  # other tokens to list at each place; None for no log-probs
    is_streamed: bool
    digest: bytes = b""  # of the request's body
    is_first_attempt: bool = False  # the client says that it is not a retry


class TokenLogprob(NamedTuple):
    """A token with the model's log-prob of it, and the likeliest tokens at its place."""

    content: bytes  # which may be a part of a character
    logprob: float
    top: Sequence["TokenLogprob"] = ()

    @property
    def text(self) -> str:
        return self.content.decode(errors="backslashreplace")

    def listed(self) -> Json:
        """Write it as Chat Completions and Responses do."""
        return self._entry() | {"top_logprobs": [other._entry() for other in self.top]}

    def _entry(self) -> Json:
        return {"token": self.text, "logprob": self.logprob, "bytes": list(self.content)}


class Piece(NamedTuple):
    """More of one choice. Its tool calls are in no piece, as each is read whole or is no call."""

    choice: int
    reasoning: str
    content: str
    logprobs: Sequence[TokenLogprob] = ()


@dataclass(frozen=True)
class Choice:
    """One sample."""

    message: Message  # normalised
    is_cut_off: bool
    tokens: int
    stop: str | None = None  # the call's stop string that ended it
    logprobs: Sequence[TokenLogprob] = ()

    @property
    def reasoning(self) -> str:
        return self.message.get("reasoning_content", "")

    @property
    def content(self) -> str:
        return self.message.get("content", "")

    @property
    def tool_calls(self) -> list[tuple[str, Json]]:
        """Each call's id, and its function with the arguments as JSON text."""
        return [
            (call["id"], call["function"] | {"arguments": as_text(call["function"]["arguments"])})
            for call in self.message.get("tool_calls", ())
        ]


@dataclass(frozen=True)
class Reply:
    choices: list[Choice]
    prompt_tokens: int

    @property
    def completion_tokens(self) -> int:
        return sum(choice.tokens for choice in self.choices)


class Stream(NamedTuple):
    """A reply that is sampled while `events` is read. Closing that gives the reply up."""

    prompt_tokens: int
    events: AsyncGenerator[Piece | Reply, None]  # pieces, and at last the reply that they join to


# An answer is cancelled if its client disconnects. A `Deliver` is called only if the reply will be
# sent, so that one which nobody saw is never kept.
Deliver = Callable[[], Reply]
Answerer = Callable[[Call], Awaitable[Deliver | Stream]]


def with_instruction(messages: list[Message], instruction: str = "") -> list[Message]:
    """Join the opening system messages and `instruction` into one, which any template takes."""
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    count = next((n for n, m in enumerate(messages) if m["role"] != "system"), len(messages))
    texts = filter(None, [*(m.get("content") for m in messages[:count]), instruction])
    system = [{"role": "system", "content": "\n\n".join(texts)}] if count or instruction else []
    return system + messages[count:]


def as_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
