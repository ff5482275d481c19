"""Tell the output head which actions are scored from each row of logits."""

import numpy as np
import torch
from torch import Tensor

from afterword.model.backends.transfers import upload


class ActionRows:
    """Each action's row of logits. Actions that follow the same tokens have the same."""

    def __init__(self, rows: np.ndarray, device: torch.device) -> None:
        order = np.argsort(rows, kind="stable")
        self._sorted = rows[order]
        self.rows, self._order, self._by_order = upload([rows, order, self._sorted], device)

    def within(self, chunk: slice, tile: slice) -> tuple[Tensor, Tensor]:
        """Return the actions of a chunk's tile, and [actions, 1]: their rows in that tile."""
        first = chunk.start + tile.start
        own = slice(*np.searchsorted(self._sorted, [first, chunk.start + tile.stop]).tolist())
        return self._order[own], self._by_order[own, None] - first
