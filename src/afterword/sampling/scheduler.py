"""Decide what the model reads next: new prompts first, and otherwise a token of each sequence."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from afterword.model.sequences import CachedSequence, Chunk
from afterword.sampling.blocks import BlockPool, BlockSpan

# Where reading may go on from a cached prefix. A recurrent state exists only where one ended.
Reuse = Literal["anywhere", "at ends", "nowhere"]


@dataclass(eq=False)
class ScheduledSequence(CachedSequence):
    spans: list[BlockSpan] = field(default_factory=list)
    is_private: bool = False  # a layer hook makes its keys differ from another's with its ids
    prefilled: int = 0


S = TypeVar("S", bound=ScheduledSequence)


class ScheduledStep(NamedTuple, Generic[S]):
    chunks: list[Chunk]  # none in a decoding step, which reads each sequence's last token
    sequences: list[S]  # whose next token is then drawn
    # In decoding, those that need no reading, each with the first that has its ids and slots.
    twins: dict[S, S]


class Scheduler(Generic[S]):
    """Admits sequences in order, as the cache has room. If it fills, the newest go back to wait.

    A sequence that runs alone may take the cache over its capacity, so that every one ends.
    """

    def __init__(self, pool: BlockPool, max_sequences: int, max_tokens: int, reuse: Reuse) -> None:
        self.pool, self.reuse = pool, reuse
        self.max_sequences, self.max_tokens = max_sequences, max_tokens
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self._half_read: S | None = None  # running, and next in line for prefill
        self._states: dict[BlockSpan, Any] = {}  # of ended sequences, oldest first

    def holds(self, sequence: S) -> bool:
        return bool(sequence.spans) or sequence in self.waiting

    def schedule(self) -> ScheduledStep[S]:
        """Choose the next step, and give slots to its tokens. The caller must run it."""
        step = self._prefill()
        return step if step.chunks else self._decode()

    def remove(self, sequence: S, keep: int) -> None:
        """Take out an ended or cancelled sequence, whose first `keep` tokens may be reused."""
        (self.running if sequence.spans else self.waiting).remove(sequence)
        is_kept = 0 < len(sequence.slots) <= keep and self.pool.is_shared(sequence.spans[-1].block)
        if self.reuse == "at ends" and is_kept:
            self._states[sequence.spans[-1]] = sequence.state.copy()
            if len(self._states) > self.max_sequences:
                del self._states[next(iter(self._states))]
        can_be_reused = self.reuse == "anywhere" or (self.reuse == "at ends" and is_kept)
        self.pool.release(sequence.spans, keep if can_be_reused else 0)
        sequence.spans, sequence.slots, sequence.state = [], [], None
        if sequence is self._half_read:
            self._half_read = None

    def forget(self) -> None:
        """Let no later sequence reuse what has been read. Those that run go on."""
        self.pool.forget()
        self._states.clear()

    def _prefill(self) -> ScheduledStep[S]:
        chunks: list[Chunk] = []
        finished: dict[tuple[int, ...], tuple[S, Chunk]] = {}  # in this step, by their ids
        room = self.max_tokens
        while self._half_read or (self.waiting and len(self.running) < self.max_sequences):
            sequence = self._half_read or self.waiting[0]
            ids = tuple(sequence.ids)
            if ids in finished and not sequence.is_private:
                first, chunk = finished[ids]
                if not self._admit(sequence, first.spans[-1]):
                    break
                chunk.twins.append(sequence)
                continue
            if not room or not (self._half_read or self._admit(sequence, self._prefix(sequence))):
                break
            start = len(sequence.slots)
            chunk = Chunk(sequence, start, min(len(ids), start + room), [])
            chunks.append(chunk)
            sequence.slots += self.pool.append(sequence.spans, chunk.ids, not sequence.is_private)
            sequence.prefilled += chunk.stop - start
            room -= chunk.stop - start
            self._half_read = None if chunk.ready else sequence
            if chunk.ready and self.pool.is_shared(sequence.spans[-1].block):
                finished[ids] = sequence, chunk
        ready: list[Any] = [sequence for chunk in chunks for sequence in chunk.ready]
        return ScheduledStep(chunks, ready, {})

    def _prefix(self, sequence: S) -> BlockSpan | None:
        """Find the end of the longest cached prefix. The last token is read, for its logits."""
        if sequence.is_private or self.reuse == "nowhere":
            return None
        found = list(self.pool.matches(sequence.ids[:-1]))
        if self.reuse == "at ends":
            found = [
                (end, length - span.length + end.length)
                for span, length in found
                for end in (BlockSpan(span.block, count + 1) for count in range(span.length))
                if end in self._states
            ]
        return max(found, key=lambda pair: pair[1])[0] if found else None

    def _admit(self, sequence: S, prefix: BlockSpan | None) -> bool:
        """Start the first waiting sequence, if that leaves a block for each one that runs."""
        spans = self.pool.hold(prefix) if prefix else []
        slots = [slot for span in spans for slot in self.pool.slots(span)]
        needed = -((len(slots) - len(sequence.ids)) // self.pool.block_tokens)
        if self.running and self.pool.available <= needed + len(self.running):
            self.pool.release(spans, keep=len(slots))
            return False
        sequence.spans, sequence.slots = spans, slots
        sequence.state = self._states.pop(prefix, None) if prefix else None
        self.running.append(self.waiting.popleft())
        return True

    def _decode(self) -> ScheduledStep[S]:
        """Give each last token a slot. Sequences share theirs until they draw different ones."""
        served = 0
        firsts: dict[tuple[BlockSpan, int], S] = {}
        twins: dict[S, S] = {}
        while served < len(self.running):
            sequence = self.running[served]
            node = sequence.spans[-1], sequence.ids[-1]
            has_room = self.pool.can_extend(sequence.spans[-1]) or self.pool.available > 0
            if node in firsts and self.reuse != "nowhere":
                first = twins[sequence] = firsts[node]
                self.pool.follow(sequence.spans, first.spans[-1])
                sequence.slots.append(first.slots[-1])
                served += 1
            elif has_room or len(self.running) == 1:
                firsts[node] = sequence
                sequence.slots += self.pool.append(sequence.spans, sequence.ids[-1:])
                served += 1
            else:
                newest = self.running[-1]
                self.remove(newest, keep=len(newest.slots))
                self.waiting.appendleft(newest)
        return ScheduledStep([], list(self.running), twins)
