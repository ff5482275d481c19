"""What DPO and a reward model share: score both sides of each pair, and learn to rank them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from afterword.engine.engine import Engine
from afterword.methods.preferences.source import EncodedPairs
from afterword.rollouts.summary import Metrics, reward_interval
from afterword.training.method import Learner
from afterword.trajectory import Trajectory

_HELD_OUT_PAIRS = 512  # at a time


class PairLearner(Learner):
    """A learner that makes one update from each batch of pairs."""

    names: tuple[str, ...] = ("loss", "score/chosen", "score/rejected")

    def __init__(self, engine: Engine) -> None:
        self.engine, self.policy = engine, engine.policy

    def backward(self, sides: list[Trajectory], is_held_out: bool) -> Tensor:
        """Add the mean loss's gradient, unless autograd is off. Return [pairs, `names`].

        A pair's sides stay in one pass, where they share their prompt and their loss.
        """
        raise NotImplementedError

    def learn(self, trajectories: list[Trajectory], step: int) -> Metrics:
        table = self.backward(trajectories, is_held_out=False)
        self.engine.optim_step()
        tokens = sum(len(side.action_ids) for side in trajectories)
        return self._metrics(table) | {"tokens/trained": tokens}

    @torch.no_grad()
    def evaluate(self, pairs: EncodedPairs) -> tuple[Metrics, list[Trajectory]]:
        """Average each metric over the held-out pairs, with an interval for the accuracy."""
        tables = []
        for start in range(0, len(pairs), _HELD_OUT_PAIRS):
            sides = pairs.trajectories(range(len(pairs))[start : start + _HELD_OUT_PAIRS])
            tables.append(self.backward(sides, is_held_out=True))
        table = torch.cat(tables)
        interval = _interval(_wins(table).tolist())
        return self._metrics(table) | {"accuracy/interval": interval, "pairs": len(pairs)}, []

    def _metrics(self, table: Tensor) -> Metrics:
        means = dict(zip(self.names, table.mean(0).tolist(), strict=True))
        margin = means["score/chosen"] - means["score/rejected"]
        return means | {"margin": margin, "accuracy": float(_wins(table).mean())}


def pairs_of(sides: list[int]) -> list[int]:
    """Return the pairs that these sides of a batch belong to."""
    return [side // 2 for side in sides[::2]]


def _wins(table: Tensor) -> Tensor:
    """Return 1 for each pair that is ranked rightly, 1/2 for a tie, and else 0."""
    return ((table[:, 1] - table[:, 2]).sign() + 1) / 2


def _interval(wins: Sequence[float]) -> list[float] | None:
    return reward_interval(
        [Trajectory(prompt_ids=(), response_ids=(), reward=x, group=i) for i, x in enumerate(wins)]
    )
