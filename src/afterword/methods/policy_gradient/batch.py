"""What is known of a batch before its first update, as [B, T] tables."""

from collections.abc import Iterable

from torch import Tensor, nn

from afterword import objectives as ops
from afterword.engine.batch import TrainBatch
from afterword.engine.engine import Engine
from afterword.methods.common.reference_kl import ReferenceKL
from afterword.objectives.centring import trusted
from afterword.rollouts.summary import Metrics
from afterword.trajectory import Trajectory


class BatchTables(TrainBatch):
    """A batch's log-probs, values and advantages: the learner fills them, each loss reads them."""

    advantages: Tensor
    needs_gradient: list[bool]  # for each trajectory

    def __init__(self, trajectories: list[Trajectory], engine: Engine) -> None:
        super().__init__(trajectories, engine.policy)
        self.engine = engine
        self.reference_kl: ReferenceKL | None = None
        self.sampler_logprobs = self.table(lambda trajectory: trajectory.sampler_logprobs)
        self.old_logprobs, self.known = self.zeros(), set[int]()  # and whose are known
        self.values: Tensor | None = None
        self.returns: Tensor | None = None
        self.teacher_metrics: Metrics = {}

    def measure(self, indices: Iterable[int], critic: nn.Module | None = None) -> None:
        """Compute the old log-probs of these trajectories and, given a critic, their values."""
        if indices := sorted(set(indices) - self.known):
            critics = [critic] if critic else []
            logprobs, *values = self.engine.measure(self, *critics, only=indices)
            self.old_logprobs += logprobs
            self.values = values[0] if values else self.values
            self.known.update(indices)

    def record_advantages(self, trained: Iterable[int]) -> None:
        """Give each trajectory that is trained on the mean of its actions' advantages."""
        means = (self.advantages.sum(1) / self.mask.sum(1).clamp(min=1)).tolist()
        for index in trained:
            self.trajectories[index].advantage = means[index]

    def metrics(self) -> Metrics:
        metrics = dict(self.teacher_metrics)
        if known := sorted(self.known):
            metrics |= self._gaps(known)
        if self.reference_kl:
            metrics |= self.reference_kl.metrics(self.old_logprobs, known)
        if self.values is not None and self.returns is not None:
            explained = ops.explained_variance(self.values, self.returns, self.mask)
            metrics["value/explained_variance"] = explained
        return metrics

    def _gaps(self, known: list[int]) -> Metrics:
        """Compare with the sampler. Only a gap under the same weights is a mismatch."""
        mask, version = self.mask[known], self.engine.policy.version
        gaps = (self.old_logprobs - self.sampler_logprobs)[known][mask]
        versions = self.table(lambda x: x.sampler_versions or [version] * len(x.action_ids))
        is_stale = versions[known][mask] < version
        metrics: Metrics = {}
        fresh = gaps[~is_stale].abs()
        if len(fresh):
            metrics |= {"mismatch/max": float(fresh.max()), "mismatch/mean": float(fresh.mean())}
        if is_stale.any():
            metrics["lag/gap"] = float(gaps.abs().mean())
            metrics["lag/untrusted"] = float((trusted(gaps.exp()) == 0).float().mean())
        return metrics
