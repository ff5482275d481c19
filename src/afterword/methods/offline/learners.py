"""Supervised training on written samples: cloning."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from afterword.engine.batch import BatchLoss, TrainBatch
from afterword.engine.engine import Engine
from afterword.methods.offline.experience import Experiences
from afterword.methods.offline.settings import SupervisedSettings
from afterword.methods.offline.source import OfflineSource
from afterword.model.paths import Scores
from afterword.rollouts.summary import Metrics
from afterword.training.method import Context, Learner, Method
from afterword.trajectory import Trajectory

_HELD_OUT_SAMPLES = 1024  # at a time


@dataclass
class Tally:
    """Sums that passes add to besides the loss, over all micro-batches and processes."""

    total: Tensor
    measure: Callable[[list[Trajectory], Scores], Tensor]  # one micro-batch's part


class Supervised(Learner):
    """A learner that minimises the cross-entropy of the output tokens."""

    names: tuple[str, ...] = ("loss", "entropy")

    def __init__(self, engine: Engine) -> None:
        self.engine, self.policy = engine, engine.policy

    def terms(self, trajectories: list[Trajectory], scores: Scores) -> list[Tensor]:
        """Return one number per action for each of `names`."""
        return [-scores.logprobs, scores.entropies]

    def learn(self, trajectories: list[Trajectory], step: int) -> Metrics:
        metrics = self._backward(trajectories)
        self.engine.optim_step()
        return metrics

    @torch.no_grad()
    def evaluate(
        self, held_out: Experiences, tally: Tally | None = None
    ) -> tuple[Metrics, list[Trajectory]]:
        """Average each term over the held-out tokens."""
        totals, tokens = dict.fromkeys(self.names, 0.0), 0
        for start in range(0, len(held_out), _HELD_OUT_SAMPLES):
            indices = range(start, min(start + _HELD_OUT_SAMPLES, len(held_out)))
            metrics = self._backward([held_out.trajectory(index) for index in indices], tally)
            count = metrics["tokens/trained"]
            tokens += count
            totals = {name: total + metrics[name] * count for name, total in totals.items()}
        return {name: total / tokens for name, total in totals.items()}, []

    def _backward(self, trajectories: list[Trajectory], tally: Tally | None = None) -> Metrics:
        batch = TrainBatch(trajectories, self.policy)
        actions, means = int(batch.mask.sum()), batch.zeros(len(self.names))
        tallied = batch.zeros(len(tally.total) if tally else 0)

        def loss(part: list[int], scores: Scores) -> Tensor:
            own = [trajectories[index] for index in part]
            terms = self.terms(own, scores)
            if tally:
                tallied.add_(tally.measure(own, scores))
            means.add_(torch.stack([term.detach().sum() for term in terms]) / actions)
            return terms[0].sum() / actions

        forward, sums = partial(self.policy, entropy=True), [means, tallied] if tally else [means]
        self.engine.forward_backward(trajectories, BatchLoss(forward, loss, sums))
        if tally:
            tally.total += tallied
        return dict(zip(self.names, means.tolist(), strict=True)) | {"tokens/trained": actions}


def build_supervised(settings: SupervisedSettings, context: Context) -> Method:
    reads_scores = settings.best_fraction < 1 or settings.columns.reward_column is not None
    source = OfflineSource(settings, context, reads_scores, settings.best_fraction)
    learner = Supervised(context.engine)
    evaluate = partial(learner.evaluate, source.held_out) if source.held_out else None
    return Method(source.policy, source, learner, evaluate, {})
