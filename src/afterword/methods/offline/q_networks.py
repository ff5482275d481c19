"""The two forms of one Q head, and the running standardisation of its input."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ROW_GAIN = 2.0  # with it, a token's part of Q learns about as fast as the state's
_MOST_DEVIATIONS = 10.0


class TableNetwork(nn.Module):
    """A Q head with a row of weights for each token: Linear, ReLU, Linear.

    Each row of the last layer is its own part plus one that all share. Without that, every token
    would have to learn the state's value anew from its few occurrences. The own parts start at 0,
    so a token that was never seen gets no advantage by chance.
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


class EmbeddingNetwork(nn.Module):
    """A Q head in which a token's own row is a linear map of its embedding. Q starts at 0."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.first, self.rows = nn.Linear(width, inner), nn.Linear(width, inner, bias=False)
        self.shared = nn.Linear(inner, 1)
        for weight in (self.rows.weight, self.shared.weight, self.shared.bias):
            nn.init.zeros_(weight)

    def features(self, states: Tensor) -> Tensor:
        return self.first(states).relu()

    def at(self, features: Tensor, embeddings: Tensor) -> Tensor:
        """Return Q of the tokens that have these embeddings. The two broadcast."""
        own = (features * self.rows(embeddings)).mean(-1)
        return _ROW_GAIN * own + self.shared(features)[..., 0]


class Standardiser(nn.Module):
    """Standardises each number of a hidden state, by a running mean and variance.

    A pretrained model's states are mostly one shared vector, with a few numbers that are a
    hundred times the rest. Beside those, a head cannot see what tells texts apart.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def forward(self, hidden: Tensor) -> Tensor:
        scaled = (hidden.float() - self.mean) * (self.variance + 1e-6).rsqrt()
        return scaled.clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def moments(self, hidden: Tensor) -> Tensor:
        """Sum [N, width] states' distances from the mean, then their squares, as [2 x width]."""
        distances = hidden.detach().float() - self.mean
        return torch.cat([distances.sum(0), distances.square().sum(0)])

    def move(self, moments: Tensor, share: float) -> None:
        """Mix in a batch, given as the mean of its `moments`."""
        distance, square = moments.to(self.mean).chunk(2)
        self.mean += share * distance
        self.variance.lerp_(square, share).sub_((share * distance).square()).clamp_(min=0)
