"""ILQL: its learner in the paper's variant and in ours, and how a run chooses between them."""

import logging
import math
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from afterword.engine.engine import Engine
from afterword.methods.offline.experience import Experiences
from afterword.methods.offline.learners import Supervised, Tally
from afterword.methods.offline.q_heads import EmbeddingQHeads, QHeads
from afterword.methods.offline.settings import PAPER_ONLY, ILQLSettings, QSettings
from afterword.methods.offline.source import OfflineSource
from afterword.model.paths import Scores
from afterword.model.policy import Policy
from afterword.objectives import ilql_terms
from afterword.rollouts.summary import Metrics
from afterword.training.method import Context, Method
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)

_TARGET_TURNOVER = 4  # alpha x moves; at 4, 2% of the targets' random start is left
_EMBEDDING_HEAD_WIDTH = 128
_STANDARDISER_SHARE = 0.1  # of each batch; the states drift as the model is cloned


class ILQL(Supervised):
    """A learner that trains Q and V heads on scores, while it clones the samples."""

    names = ("loss", "entropy", "loss/q", "loss/value", "loss/cql", "loss/cloning", "value/mean")
    heads: QHeads

    def __init__(self, engine: Engine, settings: QSettings, heads: QHeads, steps: int) -> None:
        super().__init__(engine)
        self.settings, self.heads, self.head_lr = settings, heads, settings.value_lr
        self.gamma, self.tau, self.cql_scale = settings.gamma, settings.tau, settings.cql_scale

        needed = _TARGET_TURNOVER / max(steps // settings.target_every, 1)
        self.alpha = settings.target_alpha or min(max(0.1, needed), 1.0)
        if self.alpha < min(needed, 1) or settings.target_every > steps:
            log.warning(
                "The target heads, which guide decoding, will keep much of their random start. "
                "Raise target_alpha or steps, or lower target_every."
            )

    def terms(self, trajectories: list[Trajectory], scores: Scores) -> list[Tensor]:
        states, actions = self._inputs(trajectories, scores)
        values = self.heads.value(states.float())[:, 0]
        rewards, continues = self._rewards(*self._returns(trajectories))
        logits_dtype = self.policy.dtype if self.cql_scale else None
        q, q_logprobs = self.heads.taken(states, actions, logits_dtype)
        terms = ilql_terms(
            q=q,
            target_q=self.heads.target_taken(states, actions),
            values=values,
            rewards=rewards,
            continues=continues,
            logprobs=scores.logprobs,
            q_logprobs=q_logprobs,
            gamma=self.gamma,
            tau=self.tau,
            awac_beta=self.settings.awac_beta,
        )
        loss = terms.q + terms.value + self.cql_scale * terms.conservative
        return [loss + self.settings.awac_scale * terms.cloning, scores.entropies, *terms, values]

    def learn(self, trajectories: list[Trajectory], step: int) -> Metrics:
        metrics = self._update(trajectories, step)
        if step % self.settings.target_every == 0:
            self.heads.move_targets(self.alpha)
        return metrics

    def evaluate_q(self, held_out: Experiences) -> tuple[Metrics, list[Trajectory]]:
        """Average the terms, and correlate each held-out sample's mean Q with its score."""
        tally = Tally(torch.zeros(5, device=self.policy.device), self._q_moments)
        metrics, _ = self.evaluate(held_out, tally)
        q, g, qq, gg, qg = (tally.total.cpu().double() / len(held_out)).tolist()
        variances = qq - q * q, gg - g * g
        varies = variances[0] > 1e-5 * qq and variances[1] > 1e-5 * gg  # by more than rounding
        correlation = (qg - q * g) / math.sqrt(math.prod(variances)) if varies else 0.0
        return metrics | {"q/correlation": correlation, "q/samples": len(held_out)}, []

    def extra_bytes(self, actions: int) -> int:
        """Count each Q head's features and, for the conservative term, two chunks of its logits."""
        sizes, policy = self.heads.sizes, self.policy
        logits = min(actions * sizes["vocabulary"], 2 * policy.path.backend.matmul_logits)
        each = 4 * 4 * actions * sizes["inner"]
        return sizes["count"] * (each + bool(self.cql_scale) * policy.dtype.itemsize * logits)

    def export(self, folder: Path) -> None:
        self.heads.save(folder)

    def _update(self, trajectories: list[Trajectory], step: int) -> Metrics:
        return super().learn(trajectories, step)

    def _inputs(self, trajectories: list[Trajectory], scores: Scores) -> tuple[Tensor, Tensor]:
        assert scores.hidden is not None
        ids = [token for x in trajectories for token in x.action_ids]
        actions = self.heads.actions(torch.tensor(ids, device=self.policy.device))
        return self.heads.states(scores.hidden), actions

    def _returns(self, trajectories: list[Trajectory]) -> tuple[Tensor, Tensor]:
        """Return each sample's standardised score, and its number of actions."""
        tensor = partial(torch.tensor, device=self.policy.device)
        lengths = tensor([len(x.action_ids) for x in trajectories])
        return tensor([x.reward for x in trajectories], dtype=torch.float32), lengths

    def _rewards(self, returns: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return each action's reward, and whether the next state's value is added to it."""
        rewards, last = returns.new_zeros(int(lengths.sum())), lengths.cumsum(0) - 1
        continues = torch.ones_like(rewards, dtype=torch.bool)
        rewards[last], continues[last] = returns, False
        return rewards, continues

    def _q_moments(self, trajectories: list[Trajectory], scores: Scores) -> Tensor:
        by_action = self.heads.target_taken(*self._inputs(trajectories, scores)).amin(0)
        g, lengths = self._returns(trajectories)
        q = torch.stack([sample.mean() for sample in by_action.split(lengths.tolist())])
        return torch.stack([q, g, q * q, g * g, q * g]).sum(1)


class EmbeddingILQL(ILQL):
    """ILQL for few rows. Each action's Q learns its sample's whole return, and V the mean Q."""

    heads: EmbeddingQHeads

    def __init__(
        self, engine: Engine, settings: QSettings, heads: EmbeddingQHeads, steps: int
    ) -> None:
        super().__init__(engine, settings, heads, steps)
        self.tau, self.cql_scale = 0.5, 0.0

    def _update(self, trajectories: list[Trajectory], step: int) -> Metrics:
        standardiser = self.heads.standardiser

        def moments(_: list[Trajectory], scores: Scores) -> Tensor:
            assert scores.hidden is not None
            return standardiser.moments(scores.hidden)

        def passes() -> tuple[Metrics, Tensor]:
            tally = Tally(standardiser.mean.new_zeros(2 * len(standardiser.mean)), moments)
            metrics = self._backward(trajectories, tally)
            return metrics, tally.total / metrics["tokens/trained"]

        if step == 1:  # one gradient from raw states would slow Adam for hundreds of steps
            with torch.no_grad():
                standardiser.move(passes()[1], 1.0)
        metrics, seen = passes()
        self.engine.optim_step()
        if seen.isfinite().all():  # or the update was skipped too
            standardiser.move(seen, max(1 / step, _STANDARDISER_SHARE))
        return metrics

    def _rewards(self, returns: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        rewards = returns.repeat_interleave(lengths)
        return rewards, torch.zeros_like(rewards, dtype=torch.bool)


def build(settings: ILQLSettings, context: Context) -> Method:
    def holds_out(policy: Policy) -> bool:
        return _variant(settings, policy) == "embedding"

    source = OfflineSource(settings, context, needs_reward=True, holds_out=holds_out)
    source.experiences.warn_if_flat()
    policy, variant = source.policy, _variant(settings, source.policy)
    if variant == "paper":
        inner = settings.ilql.head_width or 2 * policy.width
        with context.new_weights():
            heads = QHeads(policy.width, inner, policy.codec.vocabulary, settings.ilql.q_heads)
        learner = ILQL(context.engine, settings.ilql, heads, source.steps)
    else:
        heads = _embedding_heads(settings, source, context)
        learner = EmbeddingILQL(context.engine, settings.ilql, heads, source.steps)
        if settings.optimizer.lr == 0 and not (settings.lora.lora_rank or settings.planning.shard):
            policy.requires_grad_(False)
    source.description += f"\nThe Q heads and their loss are the `{heads.variant}` variant."
    evaluate = partial(learner.evaluate_q, source.held_out) if source.held_out else None
    resolved = {"target_alpha": learner.alpha, "head_width": heads.sizes["inner"]}
    return Method(policy, source, learner, evaluate, {"ilql_variant": variant, **resolved})


def _variant(settings: ILQLSettings, policy: Policy) -> Literal["embedding", "paper"]:
    """Choose the variant. A run from before there were two has stored the paper's settings."""
    if settings.ilql.ilql_variant:
        return settings.ilql.ilql_variant
    # So few tokens have independent embeddings, and each can learn a row of its own.
    is_small = policy.codec.vocabulary <= policy.width
    return "paper" if is_small or any(map(settings.was_given, PAPER_ONLY)) else "embedding"


def _embedding_heads(
    settings: ILQLSettings, source: OfflineSource, context: Context
) -> EmbeddingQHeads:
    policy, inner = source.policy, settings.ilql.head_width or _EMBEDDING_HEAD_WIDTH
    vocabulary = policy.codec.vocabulary
    with context.new_weights():
        heads = EmbeddingQHeads(policy.width, inner, vocabulary, settings.ilql.q_heads)
    if not context.is_dry_run:
        weight = policy.network.get_output_embeddings().weight
        heads.copy_embeddings(weight, source.experiences.action_counts(vocabulary))
    return heads
