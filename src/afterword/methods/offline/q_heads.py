"""ILQL's heads on the model's last hidden state: V, the Q heads and their lagging targets."""

import copy
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afterword._support import weight_files
from afterword.methods.offline.q_networks import EmbeddingNetwork, Standardiser, TableNetwork
from afterword.model.forward.head import Head, HeadShape

FILE_NAME = "q_heads.safetensors"
_CANDIDATES = 50


class QHeads(nn.Module):
    """The V head, the online Q heads and their target copies, as in the paper."""

    variant = "paper"

    def __init__(self, width: int, inner: int, vocabulary: int, count: int) -> None:
        super().__init__()
        self.sizes = {"width": width, "inner": inner, "vocabulary": vocabulary, "count": count}
        self.value = nn.Sequential(nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, 1))
        self.online: Any = nn.ModuleList(self._network() for _ in range(count))
        self.targets: Any = copy.deepcopy(self.online).requires_grad_(False)

    def _network(self) -> nn.Module:
        return TableNetwork(self.sizes["width"], self.sizes["inner"], self.sizes["vocabulary"])

    def states(self, hidden: Tensor) -> Tensor:
        """Turn the model's hidden states into the heads' input."""
        return hidden

    def actions(self, ids: Tensor) -> Tensor:
        """Turn token ids into the Q heads' input."""
        return ids

    def taken(
        self, states: Tensor, actions: Tensor, logits_dtype: torch.dtype | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return [heads, N] Q of `actions` and, given a dtype for the matmul, their log-softmax."""
        q, logprobs = [], []
        for network in self.online:
            features = network.features(states)
            q.append(network.at(features, actions))
            if logits_dtype is not None:
                head = Head(network.last, HeadShape(), self.sizes["vocabulary"], logits_dtype)
                logprobs.append(head.score(features, actions, 1.0, entropy=False)[0])
        return torch.stack(q), torch.stack(logprobs) if logprobs else None

    @torch.no_grad()
    def target_taken(self, states: Tensor, actions: Tensor) -> Tensor:
        """Return [heads, N] Q of `actions` under the target heads."""
        return torch.stack([x.at(x.features(states), actions) for x in self.targets])

    def advantages(self, hidden: Tensor) -> Tensor:
        """Return Q - V as [N, vocabulary], by the target heads. It guides decoding."""
        q = torch.stack([target(hidden) for target in self.targets]).amin(0)
        return q - self.value(hidden.to(q.dtype))

    def guided(self, guidance: float, top_k: int, logits: Tensor, hidden: Tensor) -> Tensor:
        """Add `guidance` times each token's advantage to logits, of which `top_k` will be kept."""
        return logits + guidance * self.advantages(hidden)

    @torch.no_grad()
    def move_targets(self, alpha: float) -> None:
        """Move the target heads a share `alpha` of the way to the online heads."""
        for target, online in zip(self.targets.parameters(), self.online.parameters(), strict=True):
            target.lerp_(online, alpha)

    def save(self, folder: Path) -> None:
        about = self.sizes | {"variant": self.variant}
        weight_files.save("q_heads", folder / FILE_NAME, self.state_dict(), about)

    @staticmethod
    def load(path: Path, device: torch.device) -> "QHeads":
        tensors, about = weight_files.load("q_heads", path, "Write it anew: train --resume.")
        kind = EmbeddingQHeads if about.pop("variant", None) == "embedding" else QHeads
        with torch.device("meta"):
            heads = kind(**{name: int(value) for name, value in about.items()})
        heads.load_state_dict(tensors, assign=True)
        return heads.to(device)


class EmbeddingQHeads(QHeads):
    """Heads that know a token by its embedding, so that what one token teaches holds for its kin.

    They read the model's states, and send no gradient back into them.
    """

    variant = "embedding"
    embeddings: Tensor

    def __init__(self, width: int, inner: int, vocabulary: int, count: int) -> None:
        super().__init__(width, inner, vocabulary, count)
        self.standardiser = Standardiser(width)
        self.register_buffer("embeddings", torch.zeros(vocabulary, width, dtype=torch.bfloat16))

    def _network(self) -> nn.Module:
        return EmbeddingNetwork(self.sizes["width"], self.sizes["inner"])

    @torch.no_grad()
    def copy_embeddings(self, weight: Tensor, counts: Tensor) -> None:
        """Fix the tokens' embeddings: centred on the data, by each id's count, and scaled."""
        shares = (counts / counts.sum()).to(weight.device, torch.float32)
        columns = weight[: len(self.embeddings)].split(256, 1)  # no float32 copy of the whole
        for own, part in zip(self.embeddings.split(256, 1), columns, strict=True):
            part = part.float()
            own.copy_((part - shares @ part) / part.std(0).clamp_min(1e-12))

    def states(self, hidden: Tensor) -> Tensor:
        return self.standardiser(hidden.detach())

    def actions(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.embeddings).float()

    def guided(self, guidance: float, top_k: int, logits: Tensor, hidden: Tensor) -> Tensor:
        """Choose among the model's likeliest tokens only: no term holds down the others' Q."""
        likeliest, ids = logits.topk(min(max(_CANDIDATES, top_k), logits.shape[1]))
        states = self.states(hidden)[:, None]
        q = self.target_taken(states, self.actions(ids)).amin(0)
        shifted = likeliest + guidance * (q - self.value(states)[..., 0])
        return torch.full_like(logits, -torch.inf).scatter_(1, ids, shifted.to(logits.dtype))
