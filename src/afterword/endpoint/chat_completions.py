"""The protocol of `POST /v1/chat/completions`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, Field, PositiveInt

from afterword.chat.messages import Json
from afterword.endpoint.body import ChatBody, Conversations, Format, Samples, TopLogprobs
from afterword.endpoint.calls import Call, Choice, Piece, Refusal, TokenLogprob
from afterword.endpoint.completions import ChoicesWriter

_ROLE = {"role": "assistant", "content": ""}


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


class ChatCompletion(ChatBody):
    messages: list[_Message] = Field(min_length=1)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    response_format: _ResponseFormat = _ResponseFormat()
    stream_options: Json = {}
    n: Samples = 1
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: list[Literal["text"]] = []

    def call(self, conversations: Conversations) -> Call:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.")
        form = self.response_format
        call = self._chat_call(
            [message.model_dump() for message in self.messages],
            Format.model_validate(form.json_schema | {"type": form.type}),
            self.max_completion_tokens or self.max_tokens,
            {"reasoning_effort": self.reasoning_effort, "verbosity": self.verbosity},
        )
        top = self.top_logprobs if self.logprobs else None
        return replace(call, samples=self.n, top_logprobs=top)

    def writer(self, model: str, conversations: Conversations) -> ChoicesWriter:
        return _Writer(model, self.stream_options, self.logprobs, self.n)


class _Writer(ChoicesWriter):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, stream_options: Json, has_logprobs: bool, samples: int) -> None:
        super().__init__(model, stream_options, has_logprobs)
        self._samples = samples
        self._has_sent_role = False

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        if self._samples > 1:  # the openai client needs the choices to begin in order
            self._has_sent_role = True
            for place in range(self._samples):
                yield self._chunk(place, {"delta": _ROLE})

    def piece(self, piece: Piece) -> Iterator[str]:
        delta = {"content": piece.content} if piece.content else {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if not self._has_sent_role:
            self._has_sent_role = True
            delta = _ROLE | delta
        yield self._chunk(piece.choice, {"delta": delta} | self._logprobs(piece.logprobs))

    def _whole(self, place: int, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": choice.content}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            message |= {"content": choice.content or None, "tool_calls": _calls(choice)}
        return {"message": message} | self._logprobs(choice.logprobs)

    def _last_chunks(self, place: int, choice: Choice) -> Iterator[str]:
        for index, call in enumerate(_calls(choice)):
            yield self._chunk(place, {"delta": {"tool_calls": [call | {"index": index}]}})
        yield self._chunk(place, {"delta": {}, "finish_reason": self._finish(choice)})

    def _logprobs(self, tokens: Sequence[TokenLogprob]) -> Json:
        listed = {"content": [token.listed() for token in tokens]}
        return {"logprobs": listed if self.has_logprobs else None}


def _calls(choice: Choice) -> list[Json]:
    return [{"id": i, "type": "function", "function": x} for i, x in choice.tool_calls]
