"""Which tokens the KV cache holds, and in which slots. No tensor is touched here.

Slots are given out in blocks. The blocks form a tree, in which a child may branch off at any token
of its parent, so a prefix is shared to its very last token and nothing is ever copied.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_UNSHARED = -1  # a generation that is never the current one


@dataclass(eq=False)
class Block:
    """Neighbouring slots, whose tokens are only ever appended to."""

    number: int
    generation: int  # of the weights that read its sequence's first token
    parent: "Block | None" = None
    branch: tuple[int, int] = (0, 0)  # how many of the parent's tokens it follows, and its first
    tokens: list[int] = field(default_factory=list)
    children: dict[tuple[int, int], list["Block"]] = field(default_factory=dict)  # by branch
    users: int = 0


class BlockSpan(NamedTuple):
    """The first tokens of a block. A sequence is a list of these."""

    block: Block
    length: int


class BlockPool:
    """Gives out blocks, and keeps those that nobody uses until their room is needed."""

    def __init__(self, capacity: int, block_tokens: int) -> None:
        self.capacity, self.block_tokens = capacity, block_tokens
        self.made = 0  # so every slot is below made x block_tokens
        self._root = Block(-1, generation=0)
        self._free: list[int] = []
        self._idle: dict[Block, None] = {}  # oldest first, and so children before their parents

    @property
    def available(self) -> int:
        """How many more blocks may be used. Past that, `append` goes over the capacity."""
        return self.capacity - self.made + len(self._free) + len(self._idle)

    def matches(self, ids: Sequence[int]) -> Iterator[tuple[BlockSpan, int]]:
        """Yield each block's part of a cached prefix of `ids`, and that prefix's length."""
        stack = [(self._root, 0)]
        while stack:
            block, start = stack.pop()
            following = ids[start : start + len(block.tokens) + 1]
            pairs = enumerate(zip(block.tokens, following, strict=False))
            length = next(
                (i for i, (a, b) in pairs if a != b), min(len(block.tokens), len(following))
            )
            if length:
                yield BlockSpan(block, length), start + length
            for branch in enumerate(following[: length + 1]):
                stack += [(child, start + branch[0]) for child in block.children.get(branch, ())]

    def hold(self, last: BlockSpan) -> list[BlockSpan]:
        """Become a user of the prefix that ends with this span, and return all its spans."""
        spans = [last]
        block = last.block
        while block.parent and block.parent.tokens:
            spans.append(BlockSpan(block.parent, block.branch[0]))
            block = block.parent
        for block, _ in spans:
            block.users += 1
            self._idle.pop(block, None)
        return spans[::-1]

    def slots(self, span: BlockSpan) -> range:
        first = span.block.number * self.block_tokens
        return range(first, first + span.length)

    def can_extend(self, span: BlockSpan) -> bool:
        """Whether the next token fits the span's block. Of several users, the first takes that."""
        return span.length == len(span.block.tokens) < self.block_tokens

    def append(self, spans: list[BlockSpan], ids: Sequence[int], share: bool = True) -> list[int]:
        """Extend a sequence's spans by some tokens, and return their slots."""
        slots: list[int] = []
        while len(slots) < len(ids):
            if not (spans and self.can_extend(spans[-1])):
                root = self._root if share else Block(-1, _UNSHARED)
                parent = spans[-1] if spans else BlockSpan(root, 0)
                spans.append(BlockSpan(self._new_child(parent, ids[len(slots)]), 0))
            block, length = spans[-1]
            block.tokens += ids[len(slots) : len(slots) + self.block_tokens - length]
            spans[-1] = BlockSpan(block, len(block.tokens))
            slots += self.slots(spans[-1])[length:]
        return slots

    def follow(self, spans: list[BlockSpan], last: BlockSpan) -> None:
        """Extend a sequence's spans by the token that another with the same ones has appended."""
        if last.block is spans[-1].block:
            spans[-1] = last
        else:
            spans.append(last)
            last.block.users += 1

    def release(self, spans: Sequence[BlockSpan], keep: int) -> None:
        """Stop using a sequence's blocks. Those of its first `keep` tokens stay cached."""
        start = sum(span.length for span in spans)
        for block, length in reversed(spans):
            block.users, start = block.users - 1, start - length
            if not block.users:
                self._idle[block] = None
                if not block.children and (start >= keep or not self.is_shared(block)):
                    self._evict(block)

    def is_shared(self, block: Block) -> bool:
        """Whether a new sequence may use it."""
        return block.generation == self._root.generation

    def forget(self) -> None:
        """Share no present block with any later sequence, as when the weights have changed."""
        for block in list(self._idle):
            self._evict(block)
        self._root = Block(-1, self._root.generation + 1)

    def _new_child(self, parent: BlockSpan, token: int) -> Block:
        if not self._free and self.made >= self.capacity and self._idle:
            self._evict(next(iter(self._idle)))
        if not self._free:
            self._free, self.made = [self.made], self.made + 1
        number, branch = heapq.heappop(self._free), (parent.length, token)
        child = Block(number, parent.block.generation, parent.block, branch, users=1)
        parent.block.children.setdefault(branch, []).append(child)
        return child

    def _evict(self, block: Block) -> None:
        assert block.parent and not block.children
        del self._idle[block]
        siblings = block.parent.children[block.branch]
        siblings.remove(block)
        if not siblings:
            del block.parent.children[block.branch]
        heapq.heappush(self._free, block.number)
