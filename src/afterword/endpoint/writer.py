"""What each protocol does to send a reply: as one response, or as server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from afterword.chat.messages import Json
from afterword.endpoint.calls import Piece, Reply


class Writer(ABC):
    """Writes the reply to one call. A stream is its opening, its pieces and its closing."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.id = uuid.uuid4().hex
        self.created = int(time.time())

    @abstractmethod
    def response(self, reply: Reply) -> Json: ...

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        return ()

    @abstractmethod
    def piece(self, piece: Piece) -> Iterable[str]: ...

    @abstractmethod
    def closing(self, reply: Reply) -> Iterable[str]:
        """Write what no piece held: the tool calls, why the reply ended, and the usage."""

    def failure(self, error: Json) -> str:
        """Write an error that came after the stream had begun."""
        return event(error, "error")

    def events(self, reply: Reply) -> Iterator[str]:
        """Write a reply that is already whole as a stream."""
        yield from self.opening(reply.prompt_tokens)
        for place, choice in enumerate(reply.choices):
            yield from self.piece(Piece(place, choice.reasoning, choice.content, choice.logprobs))
        yield from self.closing(reply)


def event(data: Json, name: str = "") -> str:
    heading = f"event: {name}\n" if name else ""
    return f"{heading}data: {json.dumps(data)}\n\n"
