"""Pack many rows into one batch without padding, in which each distinct prefix appears once.

The batch is a tree of tokens, laid out depth first. A token attends to itself and its ancestors.
"""

from bisect import bisect
from collections.abc import Sequence
from functools import cached_property
from itertools import compress, count
from operator import ne
from typing import NamedTuple

import numpy as np

from afterword.chat.codec import Ids
from afterword.trajectory import Row, Trajectory

# A repeated row adds no token to a pass, but each of its actions has a hidden state and a loss.
_ACTIONS_PER_TOKEN = 16

Span = tuple[int, int]  # start and length


class Segment(NamedTuple):
    """Neighbouring tokens of a packed batch, each of which is the parent of the next."""

    start: int
    length: int
    context: tuple[Span, ...]  # the first one's ancestors

    @property
    def stop(self) -> int:
        return self.start + self.length

    @property
    def spans(self) -> tuple[Span, ...]:
        """The last token's ancestors, and itself."""
        return *self.context, (self.start, self.length)


class PackedBatch:
    """The tokens of (prompt, continuation) pairs. `paths[i]` says where pair i's ended up.

    Without `share`, the pairs stand end to end, in their order.
    """

    def __init__(self, rows: Sequence[tuple[Ids, Ids]], share: bool = True) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.segments: list[Segment] = []
        self.paths: list[list[int]] = [[] for _ in rows]
        sequences = [prompt + rest for prompt, rest in rows]
        order = sorted(range(len(rows)), key=sequences.__getitem__) if share else range(len(rows))
        # In sorted order, no earlier row has more in common with a row than the one before it.
        previous: Ids = ()
        path: list[int] = []
        for index in order:
            ids = sequences[index]
            known = common_length(previous, ids) if share else 0
            path = path[:known] + self._add(ids[known:], known)
            self.paths[index] = path
            previous = ids

    @cached_property
    def ends(self) -> np.ndarray:
        """Where each token's descendants end. Token j is seen by those from j up to `ends[j]`."""
        ends = np.empty(len(self.ids), np.int64)
        for segment in self.segments:
            for start, length in segment.spans:
                ends[start : start + length] = segment.stop
        return ends

    def _add(self, ids: Ids, depth: int) -> list[int]:
        """Add a branch after the last row's first `depth` tokens, and return its places."""
        start = len(self.ids)
        if not ids:
            return []
        if depth and depth == self.positions[-1] + 1:  # it goes on where the last row ended
            last = self.segments[-1]
            self.segments[-1] = last._replace(length=last.length + len(ids))
        else:
            context = _first_tokens(self.segments[-1].spans, depth) if depth else ()
            self.segments.append(Segment(start, len(ids), context))
        self.ids += ids
        self.positions += range(depth, depth + len(ids))
        return list(range(start, len(self.ids)))


def common_length(left: Ids, right: Ids) -> int:
    """Return the length of two sequences' common prefix."""
    differences = compress(count(), map(ne, left, right))
    return next(differences, min(len(left), len(right)))


def distinct_tokens(rows: Sequence[Row]) -> int:
    """Count the tokens that the model reads of these rows, if they are packed into one batch."""
    tree = _Tree()
    return sum(map(tree.add, rows))


def micro_batches(
    trajectories: Sequence[Trajectory], max_tokens: int, shared: bool
) -> list[list[int]]:
    """Split trajectories, in order, into passes of at most `max_tokens`; a longer one goes alone.

    With `shared`, a pass costs what its packed batch holds. Without, rows are padded.
    """
    new_cost = _PackedCost if shared else _PaddedCost
    batches: list[list[int]] = []
    cost = new_cost()
    for index, trajectory in enumerate(trajectories):
        if not batches or cost.after(trajectory) > max_tokens:
            batches.append([])
            cost = new_cost()
            cost.after(trajectory)
        batches[-1].append(index)
    return batches


class _Tree:
    """The rows of a packed batch that is being filled."""

    def __init__(self) -> None:
        self._sorted: list[Ids] = []

    def add(self, row: Row) -> int:
        """Add a row, and return how many of its tokens are new."""
        ids = row.prompt_ids + row.response_ids[:-1]
        place = bisect(self._sorted, ids)
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        self._sorted.insert(place, ids)
        return len(ids) - max((common_length(ids, other) for other in neighbours), default=0)


class _PackedCost:
    def __init__(self) -> None:
        self._tree = _Tree()
        self._tokens = self._actions = 0

    def after(self, trajectory: Trajectory) -> int:
        self._tokens += sum(map(self._tree.add, trajectory.rows))
        self._actions += len(trajectory.action_ids)
        return max(self._tokens, self._actions // _ACTIONS_PER_TOKEN)


class _PaddedCost:
    def __init__(self) -> None:
        self._rows = self._longest = 0

    def after(self, trajectory: Trajectory) -> int:
        for row in trajectory.rows:
            self._rows += 1
            self._longest = max(self._longest, len(row.prompt_ids) + len(row.response_ids) - 1)
        return self._rows * self._longest


def _first_tokens(spans: Sequence[Span], tokens: int) -> tuple[Span, ...]:
    kept = []
    for start, length in spans:
        if tokens > 0:
            kept.append((start, min(length, tokens)))
        tokens -= length
    return tuple(kept)
