"""The order in which training meets the prompts of its tasks."""

import math
from collections import deque
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from afterword.data.order import Order
from afterword.rollouts.mixture import Pick
from afterword.rollouts.task import Task


class TaskSchedule:
    """An endless sequence of task indices, in which each task keeps close to its share throughout.

    A task's k-th turn, from 0, is due at (k + 1/2) / share, and the earliest comes next. That is
    Webster's method of apportionment. It draws no random numbers, and has no state.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        total = sum(map(Fraction, weights))
        self.shares = [Fraction(weight) / total for weight in weights]

    def counts(self, position: int) -> list[int]:
        """Count each task's turns before `position`."""
        time = max(0, position - len(self.shares))  # at which too few turns are due, if any
        counts = [math.ceil(time * share - Fraction(1, 2)) for share in self.shares]
        for _ in range(position - sum(counts)):
            counts[self._next(counts)] += 1
        return counts

    def take(self, start: int, count: int) -> list[int]:
        """Return `count` task indices from position `start`."""
        counts, indices = self.counts(start), []
        for _ in range(count):
            indices.append(self._next(counts))
            counts[indices[-1]] += 1
        return indices

    def _next(self, counts: list[int]) -> int:
        return min(range(len(counts)), key=lambda i: (2 * counts[i] + 1) / self.shares[i])


class TaskOrder:
    """Each step's prompts. The schedule names a task for each, which gives its next row."""

    def __init__(self, tasks: Sequence[Task], per_step: int, seed: int, shuffle: bool) -> None:
        self._tasks, self._per_step = tasks, per_step
        self._schedule = TaskSchedule([task.weight for task in tasks])
        self._orders = [Order(len(task.prompts), seed, shuffle) for task in tasks]
        self._positions = [0] * len(tasks)  # in those orders
        # For each step that is started and not yet trained on, its prompts' positions.
        self._ahead: deque[list[int]] = deque()

    def tasks_of(self, step: int) -> list[int]:
        return self._schedule.take((step - 1) * self._per_step, self._per_step)

    def begin(self, step: int, steps: int = 1) -> list[list[Pick]]:
        """Return the prompts of so many steps from `step`. The later ones get the same again."""
        while len(self._ahead) < steps:
            self._ahead.append(self._reserve(self.tasks_of(step + len(self._ahead))))
        picks = [self._picks(self.tasks_of(step + n), self._ahead[n]) for n in range(steps)]
        self._ahead.popleft()
        return picks

    def more(self, tasks: Sequence[int]) -> list[Pick]:
        """Return one more prompt of each of these tasks."""
        return self._picks(tasks, self._reserve(tasks))

    def skip_to(self, step: int) -> None:
        """Go on as if each earlier step had taken its prompts, and no more."""
        self._positions = self._schedule.counts((step - 1) * self._per_step)

    def state(self) -> dict[str, Any]:
        if len(self._tasks) > 1:
            state: dict[str, Any] = {"position": list(self._positions), "ahead": list(self._ahead)}
        else:
            state = {"position": self._positions[0], "ahead": [x[0] for x in self._ahead]}
        return state if self._ahead else {"position": state["position"]}

    def restore(self, state: dict[str, Any]) -> None:
        position = state["position"]
        self._positions = [position] if isinstance(position, int) else list(position)
        self._ahead = deque(
            list(range(x, x + self._per_step)) if isinstance(x, int) else x
            for x in state.get("ahead", ())
        )

    def _reserve(self, tasks: Sequence[int]) -> list[int]:
        positions = []
        for task in tasks:
            positions.append(self._positions[task])
            self._positions[task] += 1
        return positions

    def _picks(self, tasks: Sequence[int], positions: Sequence[int]) -> list[Pick]:
        return [
            Pick(task, self._tasks[task].prompts[self._orders[task].take(position, 1)[0]])
            for task, position in zip(tasks, positions, strict=True)
        ]
