"""The fields of a request that the protocols share."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from afterword.chat import limits
from afterword.chat.messages import Json, Message, normalised
from afterword.endpoint.calls import Call, Penalties, Refusal, as_text, too_long, with_instruction
from afterword.endpoint.fields import UNSUPPORTED, WITHOUT_EFFECT
from afterword.endpoint.writer import Writer
from afterword.settings.types import OneOrMore

Conversations = dict[str, list[Message]]  # by response id
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_CHARACTERS)]],
    Field(max_length=limits.MAX_STOPS),
]
Samples = Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]


class Function(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = Field(default=None, exclude=True)  # the model is not shown it


class Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = Field(default={}, alias="schema")


class Body(Penalties):
    """How to sample. Unknown fields are let through, as clients send many."""

    model_config = ConfigDict(extra="allow")

    stream: bool = False
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: NonNegativeInt | None = None
    stop: Annotated[Stops, OneOrMore] = []

    @abstractmethod
    def call(self, conversations: Conversations) -> Call: ...

    @abstractmethod
    def writer(self, model: str, conversations: Conversations) -> Writer: ...

    @property
    def unknown_fields(self) -> set[str]:
        return (self.model_extra or {}).keys() - WITHOUT_EFFECT - UNSUPPORTED.keys()

    def _sampling_call(self, limit: int | None) -> Call:
        for name, value in (self.model_extra or {}).items():
            rule = UNSUPPORTED.get(name)
            if rule and value not in rule.harmless:
                raise Refusal(f"{name} is not supported here. {rule.cure}")
        return Call(
            max_tokens=limit,
            stop=tuple(self.stop),
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            penalties=Penalties(**self.model_dump(include=set(Penalties.model_fields))),
            seed=self.seed,
            is_streamed=self.stream,
        )


class ChatBody(Body):
    """A request that has messages, and may have tools."""

    tools: list[Json] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}

    def _chat_call(
        self, messages: list[Message], form: Format, limit: int | None, hints: Json
    ) -> Call:
        """Make the call. `hints` are the protocol's own fields that the template is given."""
        call = self._sampling_call(limit)
        check_count(messages)
        functions = list(map(self._function, self.tools))
        required = self._required_tool([function.name for function in functions])
        offered = [] if self._choice() == "none" else functions
        if hints.get("reasoning_effort") == "none":
            hints = hints | {"enable_thinking": False}
        given = [*hints.items(), *self.chat_template_kwargs.items()]
        messages = _checked(messages)
        schemas = {"json_schema": form.json_schema, "json_object": {"type": "object"}}
        return replace(
            call,
            messages=with_instruction(messages, _instruction(form)),
            has_system=any(x["role"] in ("system", "developer") for x in messages),
            template_arguments={name: value for name, value in given if value is not None},
            tools=[
                {"type": "function", "function": x.model_dump(exclude_none=True)} for x in offered
            ],
            strict_tools=frozenset(function.name for function in offered if function.strict),
            required_tool=required,
            is_single_call=not self.parallel_tool_calls,
            schema=schemas.get(form.type),
        )

    def _choice(self) -> str | Json:
        """Return `tool_choice` as OpenAI's protocols write it."""
        return self.tool_choice

    def _function(self, tool: Json) -> Function:
        return _function(tool)

    def _required_tool(self, names: list[str]) -> str | None:
        choice = self._choice()
        if choice in ("auto", "none"):
            return None
        required = _function(choice).name if isinstance(choice, dict) else ""
        if not any(required in ("", name) for name in names):
            raise Refusal("tool_choice requires a tool that is not among tools.")
        return names[0] if len(names) == 1 else required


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
    """Ask for typed output in words, as a mask tells the model nothing, and a rollout has none."""
    if form.type == "json_schema":
        return f"Answer with JSON alone, which follows this schema: {as_text(form.json_schema)}"
    return "Answer with a JSON object alone." if form.type == "json_object" else ""
