"""What a decoder is told of the sequences that are being sampled. It holds no tensors."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(eq=False)
class CachedSequence:
    """A prompt with the tokens drawn so far, and where the KV cache holds them."""

    ids: list[int]
    slots: list[int] = field(default_factory=list)  # of the ids that are read, or about to be
    state: Any = None  # whatever else the decoder keeps of those, such as recurrent states
    shift: int = 0  # of its next position from its length, where pictures have a grid
    index: int = 0  # by which a layer hook knows it


class Chunk(NamedTuple):
    """The tokens start:stop of a sequence, to be read in one prefill."""

    sequence: CachedSequence
    start: int
    stop: int
    twins: list[CachedSequence]  # have the same ids and slots, and so need no reading of their own

    @property
    def ids(self) -> list[int]:
        return self.sequence.ids[self.start : self.stop]

    @property
    def ready(self) -> list[CachedSequence]:
        """The sequences whose next token can be drawn after it."""
        return [self.sequence, *self.twins] if self.stop == len(self.sequence.ids) else []
