"""The protocol of `POST /v1/completions`, and the list of choices that a chat's has too."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from afterword.chat.limits import MAX_CHOICES
from afterword.chat.messages import Json
from afterword.endpoint.body import Body, Conversations, Samples, TopLogprobs
from afterword.endpoint.calls import Call, Choice, Piece, Refusal, Reply, TokenLogprob
from afterword.endpoint.writer import Writer, event


def _several(prompt: object) -> object:
    is_several = isinstance(prompt, list) and not any(isinstance(x, int) for x in prompt)
    return prompt if is_several else [prompt]


class Completion(Body):
    prompt: Annotated[list[str | list[NonNegativeInt]], BeforeValidator(_several)] = Field(
        min_length=1
    )
    max_tokens: PositiveInt | None = None
    n: Samples = 1
    logprobs: TopLogprobs | None = None
    echo: bool = False
    stream_options: Json = {}

    def call(self, conversations: Conversations) -> Call:
        count = self.n * len(self.prompt)
        if count > MAX_CHOICES:
            raise Refusal(f"The call asks for {count:,} choices, and the most is {MAX_CHOICES}.")
        if self.echo and self.logprobs is not None:
            raise Refusal("A prompt's log-probs are not supported. Leave out echo or logprobs.")
        return replace(
            self._sampling_call(self.max_tokens),
            prompts=self.prompt,
            echoes=self.echo,
            samples=self.n,
            top_logprobs=self.logprobs,
        )

    def writer(self, model: str, conversations: Conversations) -> Writer:
        return _Writer(model, self.stream_options, self.logprobs is not None)


class ChoicesWriter(Writer):
    """Writes a reply as a list of choices, and a stream as chunks that each have one."""

    prefix: str  # of the id
    kind: str
    chunk_kind: str

    def __init__(self, model: str, stream_options: Json, has_logprobs: bool) -> None:
        super().__init__(model)
        self.has_logprobs = has_logprobs
        self._streams_usage = bool(stream_options.get("include_usage"))

    def response(self, reply: Reply) -> Json:
        choices = [
            {"index": place, **self._whole(place, choice), "finish_reason": self._finish(choice)}
            for place, choice in enumerate(reply.choices)
        ]
        return self._heading(self.kind) | {"choices": choices, "usage": _usage(reply)}

    def closing(self, reply: Reply) -> Iterator[str]:
        for place, choice in enumerate(reply.choices):
            yield from self._last_chunks(place, choice)
        if self._streams_usage:
            yield event(self._heading(self.chunk_kind) | {"choices": [], "usage": _usage(reply)})
        yield "data: [DONE]\n\n"

    @abstractmethod
    def _whole(self, place: int, choice: Choice) -> Json: ...

    @abstractmethod
    def _last_chunks(self, place: int, choice: Choice) -> Iterator[str]: ...

    def _chunk(self, place: int, fields: Json) -> str:
        choice = {"index": place, "finish_reason": None} | fields
        return event(self._heading(self.chunk_kind) | {"choices": [choice], "usage": None})

    def _heading(self, kind: str) -> Json:
        name = f"{self.prefix}-{self.id}"
        return {"id": name, "object": kind, "created": self.created, "model": self.model}

    def _finish(self, choice: Choice) -> str:
        if choice.is_cut_off:
            return "length"
        return "tool_calls" if choice.tool_calls else "stop"


class _Writer(ChoicesWriter):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, stream_options: Json, has_logprobs: bool) -> None:
        super().__init__(model, stream_options, has_logprobs)
        self._characters = Counter[int]()  # in the tokens listed so far, by choice

    def piece(self, piece: Piece) -> Iterator[str]:
        fields = {"text": piece.content, "logprobs": self._logprobs(piece.choice, piece.logprobs)}
        yield self._chunk(piece.choice, fields)

    def _whole(self, place: int, choice: Choice) -> Json:
        return {"text": choice.content, "logprobs": self._logprobs(place, choice.logprobs)}

    def _last_chunks(self, place: int, choice: Choice) -> Iterator[str]:
        yield self._chunk(place, {"text": "", "finish_reason": self._finish(choice)})

    def _logprobs(self, place: int, tokens: Sequence[TokenLogprob]) -> Json | None:
        if not self.has_logprobs:
            return None
        offsets = []
        for token in tokens:
            offsets.append(self._characters[place])
            # Bytes of the form 10xxxxxx go on with a character.
            self._characters[place] += sum(byte >> 6 != 0b10 for byte in token.content)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{x.text: x.logprob for x in (*token.top, token)} for token in tokens],
            "text_offset": offsets,
        }


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }
