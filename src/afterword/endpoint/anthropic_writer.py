"""Write a reply as Anthropic's Messages protocol does: a list of blocks, and events for each."""

from collections.abc import Iterator

from afterword.chat.messages import Json
from afterword.endpoint.calls import Choice, Piece, Reply, as_text
from afterword.endpoint.writer import Writer, event

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}


class MessageWriter(Writer):
    def __init__(self, model: str, shows_thinking: bool) -> None:
        super().__init__(model)
        self._shows_thinking = shows_thinking
        self._begun: list[str] = []  # the types of the stream's blocks, of which the last is open

    def response(self, reply: Reply) -> Json:
        (choice,) = reply.choices
        blocks = [_thinking(choice.reasoning)] if choice.reasoning and self._shows_thinking else []
        if choice.content or not choice.tool_calls:
            blocks.append(_text(choice.content))
        content = {"content": blocks + _tool_uses(choice)}
        return self._message(reply.prompt_tokens, choice.tokens) | content | _ending(choice)

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield _event("message_start", message=self._message(prompt_tokens, 0))

    def piece(self, piece: Piece) -> Iterator[str]:
        if piece.reasoning and self._shows_thinking:
            if not self._begun:
                yield from self._begin(_thinking(""))
            yield self._delta(type="thinking_delta", thinking=piece.reasoning)
        if piece.content:
            if "text" not in self._begun:
                yield from self._begin(_text(""))
            yield self._delta(type="text_delta", text=piece.content)

    def closing(self, reply: Reply) -> Iterator[str]:
        (choice,) = reply.choices
        if "text" not in self._begun and not choice.tool_calls:
            yield from self._begin(_text(""))
        for block in _tool_uses(choice):
            yield from self._begin(block | {"input": {}})
            yield self._delta(type="input_json_delta", partial_json=as_text(block["input"]))
        yield from self._end()
        usage = {"input_tokens": reply.prompt_tokens, "output_tokens": choice.tokens}
        yield _event("message_delta", delta=_ending(choice), usage=usage)
        yield _event("message_stop")

    def _message(self, input_tokens: int, output_tokens: int) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": input_tokens, "output_tokens": output_tokens},
        }

    def _begin(self, block: Json) -> Iterator[str]:
        yield from self._end()
        yield _event("content_block_start", index=len(self._begun), content_block=block)
        self._begun.append(block["type"])

    def _delta(self, **delta: str) -> str:
        return _event("content_block_delta", index=len(self._begun) - 1, delta=delta)

    def _end(self) -> Iterator[str]:
        if self._begun:
            yield _event("content_block_stop", index=len(self._begun) - 1)


def error_body(status: int, message: str) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _thinking(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool_uses(choice: Choice) -> list[Json]:
    calls = [(call["id"], call["function"]) for call in choice.message.get("tool_calls", ())]
    return [
        {"type": "tool_use", "id": call_id, "name": x["name"], "input": x["arguments"]}
        for call_id, x in calls
    ]


def _ending(choice: Choice) -> Json:
    if choice.is_cut_off:
        reason = "max_tokens"
    elif choice.tool_calls:
        reason = "tool_use"
    else:
        reason = "stop_sequence" if choice.stop else "end_turn"
    stop = choice.stop if reason == "stop_sequence" else None
    return {"stop_reason": reason, "stop_sequence": stop}


def _event(kind: str, **fields: object) -> str:
    return event({"type": kind, **fields}, kind)
