"""ILQL's heads on the model's last hidden state: V, the Q heads and their lagging targets."""

import copy
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afterword._support import weight_files
from afterword.model.head import Head, HeadShape

FILE_NAME = "q_heads.safetensors"


class _Network(nn.Module):
    """One Q head: Linear, ReLU, Linear.

    Each row of the last layer is its own part plus one that all share.

    Without that, every token would have to learn the state's value anew from its few occurrences.
    The own parts start at 0, so a token that was never seen gets no advantage by chance.
    """

    def __init__(self, width: int, inner: int, outputs: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(width, inner), nn.Linear(inner, outputs)
        self.shared = nn.Linear(inner, 1)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def features(self, hidden: Tensor) -> Tensor:
        return self.first(hidden.to(self.first.weight.dtype)).relu()

    def at(self, features: Tensor, ids: Tensor) -> Tensor:
        """Return Q of one id at each position, without the matmul over the whole vocabulary."""
        rows, biases = F.embedding(ids, self.last.weight), self.last.bias.index_select(0, ids)
        return (features * rows).sum(-1) + biases + self.shared(features)[:, 0]

    def forward(self, hidden: Tensor) -> Tensor:
        features = self.features(hidden)
        return self.last(features) + self.shared(features)


class QHeads(nn.Module):
    """The V head, the online Q heads and their target copies."""

    def __init__(self, width: int, inner: int, vocabulary: int, count: int) -> None:
        super().__init__()
        self.sizes = {"width": width, "inner": inner, "vocabulary": vocabulary, "count": count}
        self.value = nn.Sequential(nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, 1))
        self.online: Any = nn.ModuleList(_Network(width, inner, vocabulary) for _ in range(count))
        self.targets: Any = copy.deepcopy(self.online).requires_grad_(False)

    def taken(
        self, hidden: Tensor, ids: Tensor, logits_dtype: torch.dtype | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return [heads, N] Q of `ids` and, given a dtype for the matmul, their log-softmax."""
        q, logprobs = [], []
        for network in self.online:
            features = network.features(hidden)
            q.append(network.at(features, ids))
            if logits_dtype is not None:
                head = Head(network.last, HeadShape(), self.sizes["vocabulary"], logits_dtype)
                logprobs.append(head.score(features, ids, 1.0, entropy=False)[0])
        return torch.stack(q), torch.stack(logprobs) if logprobs else None

    @torch.no_grad()
    def target_taken(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """Return [heads, N] Q of `ids` under the target heads."""
        return torch.stack([target.at(target.features(hidden), ids) for target in self.targets])

    def advantages(self, hidden: Tensor) -> Tensor:
        """Return Q - V as [N, vocabulary], by the target heads. It guides decoding."""
        q = torch.stack([target(hidden) for target in self.targets]).amin(0)
        return q - self.value(hidden.to(q.dtype))

    def logit_shifts(self, guidance: float, hidden: Tensor) -> Tensor:
        return guidance * self.advantages(hidden)

    @torch.no_grad()
    def move_targets(self, alpha: float) -> None:
        """Move the target heads a share `alpha` of the way to the online heads."""
        for target, online in zip(self.targets.parameters(), self.online.parameters(), strict=True):
            target.lerp_(online, alpha)

    def save(self, folder: Path) -> None:
        weight_files.save("q_heads", folder / FILE_NAME, self.state_dict(), self.sizes)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> "QHeads":
        tensors, sizes = weight_files.load("q_heads", path, "Write it anew: train --resume.")
        with torch.device("meta"):
            heads = cls(**{name: int(value) for name, value in sizes.items()})
        heads.load_state_dict(tensors, assign=True)
        return heads.to(device)
