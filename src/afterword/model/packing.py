"""Pack many rows into one batch without padding, in which shared text appears once.

The batch is a tree, three levels deep: a prefix common to all prompts, each distinct prompt, and
each response. A token attends to its ancestors and to the earlier tokens of its own segment.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from afterword.chat.codec import Ids
from afterword.trajectory import Trajectory, rows_of

_SHORTEST_PREFIX = 8  # a shorter one saves less than its extra attention call costs


@dataclass
class AttentionBlock:
    """Neighbouring segments with the same ancestors, served by one attention call."""

    start: int
    context: tuple[int, ...]  # the blocks that every token here attends to in full
    segment_lengths: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return sum(self.segment_lengths)


class PackedBatch:
    """The tokens of (prompt, continuation) pairs. `paths[i]` says where pair i's ended up."""

    def __init__(
        self, rows: Sequence[tuple[Ids, Ids]], block_tokens: int = 128, share: bool = True
    ) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.blocks: list[AttentionBlock] = []
        self.paths: list[list[int]] = [[] for _ in rows]
        self._block_tokens = block_tokens
        self._open: AttentionBlock | None = None  # the last block, while it may take more segments

        if not share:
            self.paths = [self._add_leaf(prompt + rest, (), []) for prompt, rest in rows]
            return
        families: dict[Ids, list[int]] = {}
        for index, (prompt, _) in enumerate(rows):
            families.setdefault(prompt, []).append(index)
        prefix = _common_prefix(list(families))
        root, root_path = self._add_ancestor(prefix, (), [])
        for prompt, members in families.items():
            own, context, path = prompt[len(prefix) :], root, root_path
            if len(members) > 1:
                context, path = self._add_ancestor(own, context, path)
                own = ()
            for index in members:
                self.paths[index] = self._add_leaf(own + rows[index][1], context, path)

    def _add_ancestor(
        self, ids: Ids, context: tuple[int, ...], path: list[int]
    ) -> tuple[tuple[int, ...], list[int]]:
        if not ids:
            return context, path
        self._open = None
        path = self._add_leaf(ids, context, path)
        self._open = None
        return (*context, len(self.blocks) - 1), path

    def _add_leaf(self, ids: Ids, context: tuple[int, ...], path: list[int]) -> list[int]:
        if not ids:
            return path
        start, block = len(self.ids), self._open
        # Each block copies its context's keys, so a long context is worth a longer block.
        room = max(self._block_tokens, len(path) // 2)
        if block is None or block.context != context or block.length + len(ids) > room:
            block = self._open = AttentionBlock(start, context)
            self.blocks.append(block)
        block.segment_lengths.append(len(ids))
        self.ids += ids
        self.positions += range(len(path), len(path) + len(ids))
        return [*path, *range(start, start + len(ids))]


def _common_prefix(prompts: list[Ids]) -> Ids:
    prefix = tuple(os.path.commonprefix(prompts))  # noqa: RUF071 - these are ids, not paths
    return prefix if len(prompts) > 1 and len(prefix) >= _SHORTEST_PREFIX else ()


def micro_batches(rows: Sequence[Trajectory], max_tokens: int, shared: bool) -> list[list[int]]:
    """Split rows, in order, into passes of at most `max_tokens`; a longer row goes alone.

    With `shared`, a pass costs what its packed batch holds. Without, rows are padded.
    """
    prefix = len(_common_prefix(list({row.prompt_ids for row in rows_of(rows)}))) if shared else 0
    batches: list[list[int]] = []
    prompts: set[Ids] = set()
    tokens = longest = count = 0
    for index, row in enumerate(rows):
        lengths = [len(part.prompt_ids) + len(part.response_ids) - 1 for part in row.rows]
        known = len(row.prompt_ids) if row.prompt_ids in prompts else prefix
        tokens, count = tokens + sum(lengths) - known, count + len(lengths)
        longest = max(longest, *lengths)
        if not batches or (tokens if shared else longest * count) > max_tokens:
            batches.append([])
            prompts, tokens, longest, count = set(), sum(lengths), max(lengths), len(lengths)
        batches[-1].append(index)
        prompts.add(row.prompt_ids)
    return batches
