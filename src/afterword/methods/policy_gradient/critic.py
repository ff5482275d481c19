"""PPO's value head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afterword.model.paths import Scores


class Critic(nn.Module):
    """A linear value head on the policy's last hidden state. It starts by predicting 0."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, scores: Scores, trajectories: object) -> Tensor:
        assert scores.hidden is not None
        # Hidden states differ a hundredfold in size between models; normalised, one lr fits all.
        hidden = F.layer_norm(scores.hidden.to(self.weight.dtype), self.weight.shape)
        return hidden @ self.weight + self.bias
