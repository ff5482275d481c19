"""The order in which training meets its rows."""

import numpy as np

from afterword._support import seeds


class Order:
    """An endless sequence of row indices. A batch runs into the next epoch, so none is dropped."""

    def __init__(self, size: int, seed: int, shuffle: bool) -> None:
        self.size, self.seed, self.shuffle = size, seed, shuffle
        self._epoch, self._rows = -1, np.arange(size)

    def take(self, start: int, count: int) -> list[int]:
        """Return `count` row indices from position `start`."""
        return [self._at(position) for position in range(start, start + count)]

    def _at(self, position: int) -> int:
        epoch, offset = divmod(position, self.size)
        if self.shuffle and epoch != self._epoch:
            generator = np.random.default_rng((self.seed, seeds.ORDER, epoch))
            self._epoch, self._rows = epoch, generator.permutation(self.size)
        return int(self._rows[offset])
