"""ILQL's heads on the model's last hidden state: V, the Q heads and their lagging targets."""

import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afterword._support import weight_files
from afterword.model.head import Head, HeadShape

FILE_NAME = "q_heads.safetensors"


class _Network(nn.Module):
    """Linear, ReLU, Linear. Each row of the last layer is its own part plus one that all share.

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
        """One output for each position, without the product over the whole vocabulary."""
        rows, biases = F.embedding(ids, self.last.weight), self.last.bias.index_select(0, ids)
        return (features * rows).sum(-1) + biases + self.shared(features)[:, 0]

    def forward(self, hidden: Tensor) -> Tensor:
        features = self.features(hidden)
        return self.last(features) + self.shared(features)


class QHeads(nn.Module):
    def __init__(self, width: int, inner: int, vocabulary: int, count: int) -> None:
        super().__init__()
        self.sizes = {"width": width, "inner": inner, "vocabulary": vocabulary, "count": count}
        self.value = nn.Sequential(nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, 1))
        self.online = nn.ModuleList(_Network(width, inner, vocabulary) for _ in range(count))
        self.targets = copy.deepcopy(self.online).requires_grad_(False)

    def taken(
        self, hidden: Tensor, ids: Tensor, as_logits: torch.dtype | None
    ) -> tuple[Tensor, Tensor | None]:
        """[heads, N] Q of `ids`; given a dtype to multiply in, their log-softmax too."""
        q, logprobs = [], []
        for network in self._networks(self.online):
            features = network.features(hidden)
            q.append(network.at(features, ids))
            if as_logits is not None:
                head = Head(network.last, HeadShape(), self.sizes["vocabulary"], as_logits)
                logprobs.append(head.score(features, ids, 1.0, entropy=False)[0])
        return torch.stack(q), torch.stack(logprobs) if logprobs else None

    @torch.no_grad()
    def target_taken(self, hidden: Tensor, ids: Tensor) -> Tensor:
        networks = self._networks(self.targets)
        return torch.stack([network.at(network.features(hidden), ids) for network in networks])

    def advantages(self, hidden: Tensor) -> Tensor:
        """[N, vocabulary], by the target heads: what guides decoding."""
        q = torch.stack([target(hidden) for target in self.targets]).amin(0)
        return q - self.value(hidden.to(q.dtype))

    def logit_shifts(self, guidance: float, hidden: Tensor) -> Tensor:
        return guidance * self.advantages(hidden)

    @torch.no_grad()
    def move_targets(self, alpha: float) -> None:
        """`alpha` is the online heads' share."""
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

    @staticmethod
    def _networks(modules: nn.ModuleList) -> list[_Network]:
        return [module for module in modules if isinstance(module, _Network)]
