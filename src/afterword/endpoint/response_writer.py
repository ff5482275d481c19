"""Write a reply as the Responses protocol does: a list of items, and events for each."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from afterword.chat.messages import Json, Message
from afterword.endpoint.calls import Choice, Piece, Reply, TokenLogprob
from afterword.endpoint.writer import Writer, event


class ResponseWriter(Writer):
    """`asked` are the request's fields that a response repeats. `keep` is given its id and text."""

    def __init__(self, model: str, asked: Json, keep: Callable[[str, Message], None]) -> None:
        super().__init__(model)
        self._asked, self._keep = asked, keep
        self._numbers = itertools.count()
        self._begun: list[Json] = []  # the stream's items so far, of which the last is open
        self._reasoning = ""
        self._logprobs: list[TokenLogprob] = []  # that wait for some text to go with

    def response(self, reply: Reply) -> Json:
        (choice,) = reply.choices
        self._keep(f"resp_{self.id}", choice.message)
        return self._heading() | {
            "status": _status(choice),
            "incomplete_details": {"reason": "max_output_tokens"} if choice.is_cut_off else None,
            "output": list(self._output(choice)),
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        begun: Json = self._heading() | {"status": "in_progress", "output": [], "usage": None}
        for kind in ("created", "in_progress"):
            yield self._event(kind, {"response": begun})

    def piece(self, piece: Piece) -> Iterator[str]:
        self._logprobs += piece.logprobs
        if piece.reasoning:
            yield from self._begin(self._reasoning_item(""))
            self._reasoning += piece.reasoning
            yield self._item_event("reasoning_text.delta", delta=piece.reasoning, content_index=0)
        if piece.content:
            yield from self._begin(self._message_item("", "in_progress", ()))
            listed = [token.listed() for token in self._logprobs]
            self._logprobs.clear()
            yield self._item_event(
                "output_text.delta", delta=piece.content, content_index=0, logprobs=listed
            )

    def closing(self, reply: Reply) -> Iterator[str]:
        response = self.response(reply)
        for item in response["output"]:
            if item["type"] != "reasoning":
                yield from self._begin(item)
                yield from self._end(item)
        yield self._event(response["status"], {"response": response})

    def failure(self, error: Json) -> str:
        fields = {"type": "error", "sequence_number": next(self._numbers)}
        return event(error | error["error"] | fields, "error")

    def _heading(self) -> Json:
        name = {"id": f"resp_{self.id}", "object": "response"}
        return name | {"created_at": self.created, "model": self.model} | self._asked

    def _output(self, choice: Choice) -> Iterator[Json]:
        if choice.reasoning:
            yield self._reasoning_item(choice.reasoning)
        if choice.content or not choice.tool_calls:
            yield self._message_item(choice.content, _status(choice), choice.logprobs)
        for call_id, function in choice.tool_calls:
            call = {"call_id": call_id, **function, "status": "completed"}
            yield {"type": "function_call", "id": f"fc_{call_id}", **call}

    def _reasoning_item(self, text: str) -> Json:
        parts = [{"type": "reasoning_text", "text": text}]
        return {"type": "reasoning", "id": f"rs_{self.id}", "summary": [], "content": parts}

    def _message_item(self, text: str, status: str, logprobs: Sequence[TokenLogprob]) -> Json:
        listed = [token.listed() for token in logprobs]
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": listed}
        message = {"role": "assistant", "content": [part], "status": status}
        return {"type": "message", "id": f"msg_{self.id}", **message}

    def _begin(self, item: Json) -> Iterator[str]:
        """Open an item, unless it is open. The reasoning ends where another item begins."""
        if self._begun and self._begun[-1]["id"] == item["id"]:
            return
        if self._begun and self._begun[-1]["type"] == "reasoning":
            yield from self._end(self._reasoning_item(self._reasoning))
        self._begun.append(item)
        empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield self._item_event("output_item.added", item=item | empty | {"status": "in_progress"})
        for part in item.get("content", ()):
            yield self._item_event("content_part.added", content_index=0, part=part)

    def _end(self, item: Json) -> Iterator[str]:
        if item["type"] == "function_call":
            yield self._item_event("function_call_arguments.delta", delta=item["arguments"])
            yield self._item_event(
                "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        for part in item.get("content", ()):
            fields = {"text": part["text"], "logprobs": part.get("logprobs", [])}
            yield self._item_event(f"{part['type']}.done", content_index=0, **fields)
            yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._item_event("output_item.done", item=item)

    def _item_event(self, kind: str, **fields: object) -> str:
        place = {"output_index": len(self._begun) - 1, "item_id": self._begun[-1]["id"]}
        return self._event(kind, place | fields)

    def _event(self, kind: str, fields: Json) -> str:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(self._numbers), **fields}, name)


def _status(choice: Choice) -> str:
    return "incomplete" if choice.is_cut_off else "completed"
