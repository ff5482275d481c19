"""Show pictures to a forward pass, whose tokens may be any parts of its sequences.

The model's own forward puts the features in place. Only they come from us, not from its tower.

Private interfaces: `get_image_features` and `get_rope_index` of transformers' multimodal models.
"""

import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from afterword.chat.pictures.picture import PictureToken
from afterword.errors import UsageError
from afterword.model.backends.transfers import upload
from afterword.model.border import Network
from afterword.model.patches.scope import Patch, applied
from afterword.model.vision.tower import Features, Tower

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class Placed(NamedTuple):
    """Some tokens of a sequence, and their places in a pass."""

    ids: Sequence[int]  # the whole sequence
    start: int
    places: Sequence[int]  # of the tokens from `start` on


class Shown(NamedTuple):
    """The arguments of a pass."""

    ids: Tensor  # [B, T], with the model's placeholder in each slot
    positions: Tensor  # [B, T], or [3, B, T]
    arguments: dict[str, Any]  # that make the model take the features
    token_types: dict[str, Tensor]  # for a model that attends to a picture's slots otherwise
    shifts: list[int]  # for each sequence, how far later positions are from their indices


@contextmanager
def showing(tower: Tower, placed: Sequence[Placed], shape: tuple[int, int]) -> Iterator[Shown]:
    """Prepare a pass of this shape, which must be made inside. Other places are padding."""
    body, slot_id = tower.body, tower.processor.slot_id
    pictures = _Pictures(tower, placed)
    ids, rows = np.zeros(shape[0] * shape[1], np.int64), np.full(shape[0] * shape[1], -1)
    positions, shifts = np.zeros((3 if pictures.has_grids else 1, len(ids)), np.int64), []
    for sequence, start, places in placed:
        plain, own_rows, own_positions = pictures.layout(tuple(sequence))
        part = slice(start, start + len(places))
        ids[places], rows[places] = plain[part], own_rows[part]
        positions[:, places] = own_positions[:, part]
        shifts.append(int(own_positions.max()) + 1 - len(sequence))

    device, arguments = tower.device, {}
    patches = []
    if (rows >= 0).any():
        output = pictures.take(rows[ids == slot_id]).as_output()
        patches.append(Patch(body, "get_image_features", lambda *_, **__: output))
        arguments["pixel_values"] = torch.zeros(0, device=device)
    is_slot = upload((rows >= 0).reshape(shape), device)
    with applied(patches):
        yield Shown(
            upload(ids.reshape(shape), device),
            upload(positions.reshape(-1, *shape), device).squeeze(0),
            arguments,
            dict.fromkeys(token_types_of(body), is_slot),
            shifts,
        )


def token_types_of(body: Network) -> list[str]:
    """Name the arguments by which a model is told which tokens are a picture's slots."""
    return [name for name in _TOKEN_TYPES if name in inspect.signature(body.forward).parameters]


class _Pictures:
    """The distinct pictures of a pass's sequences, whose features are numbered as one table."""

    def __init__(self, tower: Tower, placed: Sequence[Placed]) -> None:
        self._tower, self._slot_id = tower, tower.processor.slot_id
        tokens = dict.fromkeys(x for each in placed for x in each.ids if type(x) is PictureToken)
        self._features: dict[int, Features] = {x: tower.features(x.picture) for x in tokens}
        sizes = [x.levels.shape[1] for x in self._features.values()]
        self._first_rows: dict[int, int] = dict(
            zip(tokens, np.cumsum([0, *sizes]).tolist(), strict=False)
        )
        self.has_grids = hasattr(tower.body, "get_rope_index")
        self._layouts: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def layout(self, ids: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the model's ids, each token's row of features or -1, and [axes, T] positions."""
        if ids not in self._layouts:
            plain, rows, grids = self._slots(ids)
            positions = np.arange(len(ids))[None]
            if self.has_grids and grids:
                found, _ = self._tower.body.get_rope_index(
                    torch.from_numpy(plain)[None],
                    mm_token_type_ids=torch.from_numpy(rows >= 0).int()[None],
                    image_grid_thw=torch.cat(grids),
                )
                positions = found[:, 0].numpy()
            self._layouts[ids] = plain, rows, positions
        return self._layouts[ids]

    def take(self, rows: np.ndarray) -> Features:
        """Return these rows, as if they were one picture's.

        The model fills every placeholder. One that was sampled or written is an ordinary token, so
        its row, -1, holds its own embedding.
        """
        levels = [x.levels for x in self._features.values()]
        device = levels[0].device
        if (rows < 0).any():
            own = self._tower.body.get_input_embeddings()(upload([self._slot_id], device))
            levels.append(F.pad(own[None], (0, 0, 0, 0, 0, len(levels[0]) - 1)))
        table = torch.cat(levels, dim=1)
        taken = table.index_select(1, upload(rows % table.shape[1], device))
        return next(iter(self._features.values()))._replace(levels=taken)

    def _slots(self, ids: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, list[Tensor]]:
        plain, rows, grids, seen = [], [], [], Counter[int]()
        for token in ids:
            features = self._features.get(token)
            plain.append(self._slot_id if features else token)
            if not features:
                rows.append(-1)
                continue
            offset = seen[token] % features.levels.shape[1]
            seen[token] += 1
            rows.append(self._first_rows[token] + offset)
            if not offset and features.grid is not None:
                grids.append(features.grid)
        if any(count % self._features[token].levels.shape[1] for token, count in seen.items()):
            raise UsageError(
                "A sequence does not have one slot for each feature of its picture. Use the same "
                "processor_kwargs as when it was sampled, and do not cut its ids."
            )
        return np.array(plain, np.int64), np.array(rows), grids
