"""Recent rollouts, kept for more updates within limits on their number, age and use."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from afterword.trajectory import Trajectory


@dataclass(eq=False)
class Entry:
    """A rollout in the replay buffer, with its baseline and how often it was trained on."""

    rollout: Trajectory
    baseline: float  # fixed on entry, when it cannot depend on this rollout
    uses: int = 0
    scale: float = 1.0  # of the advantages in its batch

    @property
    def advantage(self) -> float:
        return ((self.rollout.reward or 0.0) - self.baseline) / self.scale


@dataclass
class Buffer:
    """The replay buffer."""

    capacity: int
    max_age: int
    max_reuse: int
    entries: list[Entry] = field(default_factory=list)

    def add(self, entries: Sequence[Entry], version: int) -> None:
        """Add entries, dropping those that are too old or over the capacity."""
        young = (e for e in self.entries if version - e.rollout.version <= self.max_age)
        self.entries = [*young, *entries][-self.capacity :]

    def sample(self, count: int, generator: np.random.Generator) -> list[Entry]:
        """Draw up to `count` entries without replacement, dropping any that are used up."""
        self.entries = [entry for entry in self.entries if entry.uses < self.max_reuse]
        # In order, so that rollouts of one prompt and of one sampler stay together.
        chosen = sorted(generator.permutation(len(self.entries))[:count])
        return [self.entries[index] for index in chosen]

    def discard(self, entries: Sequence[Entry]) -> None:
        unwanted = set(entries)
        self.entries = [entry for entry in self.entries if entry not in unwanted]
