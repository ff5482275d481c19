"""The learners for written samples: supervised cloning, and ILQL."""

import logging
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from afterword._support.processes import Processes
from afterword.methods.offline.experience import Experiences
from afterword.methods.offline.q_heads import QHeads
from afterword.methods.offline.settings import ILQLSettings, SupervisedSettings
from afterword.methods.offline.source import OfflineSource
from afterword.model.paths import Scores
from afterword.model.policy import Policy
from afterword.objectives import ilql_terms
from afterword.rollouts.summary import Metrics
from afterword.training.method import Context, Learner, Method, Update
from afterword.training.micro_batches import MicroBatcher
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)

_TARGET_TURNOVER = 4  # alpha x moves; at 4, 2% of the targets' random start is left
_HELD_OUT_SAMPLES = 1024  # at a time


class Supervised(Learner):
    """A learner that minimises the cross-entropy of the output tokens."""

    names: tuple[str, ...] = ("loss", "entropy")

    def __init__(self, policy: Policy, processes: Processes) -> None:
        self.policy, self.processes = policy, processes

    def terms(self, trajectories: list[Trajectory], scores: Scores) -> list[Tensor]:
        """Return one number per action for each of `names`."""
        return [-scores.logprobs, scores.entropies]

    def learn(self, trajectories: list[Trajectory], step: int, update: Update) -> Metrics:
        with update():
            return self._backward(trajectories)

    @torch.no_grad()
    def evaluate(self, held_out: Experiences) -> tuple[Metrics, list[Trajectory]]:
        """Average each term over the held-out tokens."""
        totals, tokens = dict.fromkeys(self.names, 0.0), 0
        for start in range(0, len(held_out), _HELD_OUT_SAMPLES):
            indices = range(start, min(start + _HELD_OUT_SAMPLES, len(held_out)))
            with self.policy.fixed_weights():
                metrics = self._backward([held_out.trajectory(index) for index in indices])
            tokens += (count := metrics["tokens/trained"])
            totals = {name: total + metrics[name] * count for name, total in totals.items()}
        return {name: total / tokens for name, total in totals.items()}, []

    def _backward(self, trajectories: list[Trajectory]) -> Metrics:
        batcher = MicroBatcher(trajectories, self.policy, self.processes)
        actions, means = int(batcher.mask.sum()), batcher.sums(len(self.names))

        def loss(part: list[int], scores: Scores) -> Tensor:
            terms = self.terms([trajectories[index] for index in part], scores)
            means.add_(torch.stack([term.detach().sum() for term in terms]) / actions)
            return terms[0].sum() / actions

        batcher.backward(range(len(trajectories)), loss, partial(self.policy, entropy=True))
        self.processes.sum([means])
        return dict(zip(self.names, means.tolist(), strict=True)) | {"tokens/trained": actions}


class ILQL(Supervised):
    """A learner that trains Q and V heads on scores, while it clones the samples."""

    names = ("loss", "entropy", "loss/q", "loss/value", "loss/cql", "loss/cloning", "value/mean")
    heads: QHeads

    def __init__(self, policy: Policy, processes: Processes, settings: ILQLSettings) -> None:
        super().__init__(policy, processes)
        self.settings, self.head_lr = settings, settings.value_lr
        inner = settings.head_width or 2 * policy.width
        self.heads = QHeads(policy.width, inner, policy.codec.vocabulary, settings.q_heads)

        needed = _TARGET_TURNOVER / max(settings.steps // settings.target_every, 1)
        self.alpha = settings.target_alpha or min(max(0.1, needed), 1.0)
        if self.alpha < min(needed, 1) or settings.target_every > settings.steps:
            log.warning(
                "The target heads, which guide decoding, will keep much of their random start. "
                "Raise target_alpha or steps, or lower target_every."
            )

    def terms(self, trajectories: list[Trajectory], scores: Scores) -> list[Tensor]:
        settings, hidden, device = self.settings, scores.hidden, self.policy.device
        assert hidden is not None
        ids = torch.tensor([token for x in trajectories for token in x.action_ids], device=device)
        last = torch.tensor([len(x.action_ids) for x in trajectories], device=device).cumsum(0) - 1
        values = self.heads.value(hidden.float())[:, 0]
        rewards, continues = torch.zeros_like(values), torch.ones_like(ids, dtype=torch.bool)
        rewards[last], continues[last] = values.new_tensor([x.reward for x in trajectories]), False
        logits_dtype = self.policy.dtype if settings.cql_scale else None
        q, q_logprobs = self.heads.taken(hidden, ids, logits_dtype)
        terms = ilql_terms(
            q=q,
            target_q=self.heads.target_taken(hidden, ids),
            values=values,
            rewards=rewards,
            continues=continues,
            logprobs=scores.logprobs,
            q_logprobs=q_logprobs,
            gamma=settings.gamma,
            tau=settings.tau,
            awac_beta=settings.awac_beta,
        )
        loss = terms.q + terms.value + settings.cql_scale * terms.conservative
        return [loss + settings.awac_scale * terms.cloning, scores.entropies, *terms, values]

    def learn(self, trajectories: list[Trajectory], step: int, update: Update) -> Metrics:
        metrics = super().learn(trajectories, step, update)
        if step % self.settings.target_every == 0:
            self.heads.move_targets(self.alpha)
        return metrics

    def extra_bytes(self, actions: int) -> int:
        """Count each Q head's features and, for the conservative term, two chunks of its logits."""
        sizes, policy = self.heads.sizes, self.policy
        logits = min(actions * sizes["vocabulary"], 2 * policy.path.backend.matmul_logits)
        each = 4 * 4 * actions * sizes["inner"]
        return sizes["count"] * (
            each + bool(self.settings.cql_scale) * policy.dtype.itemsize * logits
        )

    def export(self, folder: Path) -> None:
        self.heads.save(folder)


def build_supervised(settings: SupervisedSettings, context: Context) -> Method:
    reads_scores = settings.best_fraction < 1 or settings.reward_column is not None
    source = OfflineSource(settings, context, reads_scores, settings.best_fraction)
    return _method(source, Supervised(source.policy, context.processes), {})


def build_ilql(settings: ILQLSettings, context: Context) -> Method:
    source = OfflineSource(settings, context, needs_reward=True)
    source.experiences.warn_if_flat()
    with context.new_weights():
        learner = ILQL(source.policy, context.processes, settings)
    resolved = {"target_alpha": learner.alpha, "head_width": learner.heads.sizes["inner"]}
    return _method(source, learner, resolved)


def _method(source: OfflineSource, learner: Supervised, resolved: Metrics) -> Method:
    evaluate = partial(learner.evaluate, source.held_out) if source.held_out else None
    return Method(source.policy, source, learner, evaluate, resolved)
