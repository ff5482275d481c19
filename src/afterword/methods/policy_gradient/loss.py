"""The policy-gradient loss of one minibatch, and its gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from afterword import objectives as ops
from afterword.diagnostics import clipping
from afterword.engine.batch import BatchLoss
from afterword.errors import UsageError
from afterword.methods.policy_gradient.batch import BatchTables
from afterword.model.paths import Scores
from afterword.rollouts.summary import Metrics
from afterword.trajectory import Trajectory, padded
from afterword.user_code.containment import contained
from afterword.user_code.functions import Signature, describe, name_of


class PolicyLoss:
    """The policy, value and entropy losses of a batch, taken a minibatch at a time."""

    def __init__(
        self,
        batch: BatchTables,
        objective: ops.Objective,
        critic: nn.Module | None,
        own_loss: Callable[..., Tensor] | None,
    ) -> None:
        self.batch, self.engine, self.mask = batch, batch.engine, batch.mask
        self.objective, self.critic, self.own_loss = objective, critic, own_loss

    def backward(self, indices: list[int], is_first: bool) -> Metrics:
        """Add the gradient of one minibatch, which may be the first of its batch."""
        batch, objective, mask = self.batch, self.objective, self.mask[indices]
        # Skipped trajectories still count in the denominator.
        self.weights = batch.zeros()
        self.weights[indices] = ops.token_weights(
            mask, objective.aggregation, norm_len=objective.norm_len, dtype=batch.dtype
        )
        trained = [index for index in indices if self.batch.needs_gradient[index]]
        self.logprobs, self.totals = batch.zeros(), batch.zeros(2)
        own = self._own_loss(indices, is_first) if self.own_loss else None
        sums = self.logprobs, self.totals
        terms = BatchLoss(self._forward, partial(self._loss, own), sums, only=trained)
        self.engine.forward_backward(batch.trajectories, terms)
        unknown = [index for index in trained if index not in self.batch.known]
        self.batch.old_logprobs[unknown] = self.logprobs[unknown]
        self.batch.known.update(unknown)
        loss, value_loss = self.totals.tolist()
        return (
            {"loss": loss + (own[0] if own else 0), "tokens/trained": int(self.mask[trained].sum())}
            | ({"value/loss": value_loss} if self.critic else {})
            | self._clipping(indices, trained)
        )

    def _forward(self, trajectories: list[Trajectory]) -> Scores:
        return self.engine.policy(trajectories, entropy=bool(self.objective.entropy_coef))

    def _action_logprobs(self, scores: Scores) -> Tensor:
        return scores.logprobs

    def _token_losses(self, part: list[int], logprobs: Tensor, scores: Scores) -> Tensor:
        return ops.token_losses(self.objective, **self._inputs(part, logprobs), check=False)

    def _inputs(self, part: list[int], logprobs: Tensor) -> dict[str, Any]:
        batch = self.batch
        is_known = part[0] in batch.known  # true of all of an update's trajectories, or of none
        return {
            "logprobs": logprobs,
            "old_logprobs": batch.old_logprobs[part] if is_known else logprobs.detach(),
            "advantages": batch.advantages[part],
            "response_mask": self.mask[part],
            "ref_logprobs": batch.reference_kl.logprobs[part] if batch.reference_kl else None,
            "rollout_logprobs": batch.sampler_logprobs[part],
            "kl_weights": batch.reference_kl.weights[part] if batch.reference_kl else None,
        }

    def _loss(self, own: tuple[float, Tensor] | None, part: list[int], scores: Scores) -> Tensor:
        objective, mask, weights = self.objective, self.mask[part], self.weights[part]
        logprobs = padded(self._action_logprobs(scores), mask)
        self.logprobs[part] = logprobs.detach()
        terms = -objective.entropy_coef * padded(scores.entropies, mask)
        if own is None:
            terms = terms + self._token_losses(part, logprobs, scores)
        if self.critic and self.batch.values is not None and self.batch.returns is not None:
            trajectories = [self.batch.trajectories[index] for index in part]
            values = padded(self.critic(scores, trajectories), mask)
            old, returns = self.batch.values[part], self.batch.returns[part]
            errors = ops.value_loss(
                values, old, returns, mask, clip=objective.value_clip, check=False
            )
            self.totals[1] += (errors.detach() * weights).sum()
            terms = terms + objective.value_coef * errors
        loss = (terms * weights).sum()
        self.totals[0] += loss.detach()
        return loss if own is None else loss + (logprobs * own[1][part]).sum()

    def _own_loss(self, indices: list[int], is_first: bool) -> tuple[float, Tensor]:
        """Compute the user's loss on the whole minibatch, and its gradient on each log-prob.

        Micro-batches then only carry that gradient back, so any way of averaging stays exact.
        """
        function = self.own_loss
        assert function is not None
        current = self.batch.old_logprobs
        if not is_first:
            (current,) = self.engine.measure(self.batch, only=indices)
        logprobs = current[indices].requires_grad_()
        gradient = self.batch.zeros()
        try:
            kl_coef = 0.0 if self.objective.kl_placement == "reward" else self.objective.kl_coef
            offered = self._inputs(indices, logprobs) | {"kl_coef": kl_coef}
            with contained():
                loss = function(**Signature(function).select(offered))
            (gradient[indices],) = torch.autograd.grad(loss, logprobs)
        except Exception as error:
            raise UsageError(
                f"The loss {name_of(function)} failed: {describe(error)}. It must return a scalar "
                "that depends on logprobs."
            ) from error
        return loss.item(), torch.where(self.mask, gradient, 0.0)

    def _clipping(self, indices: list[int], trained: list[int]) -> Metrics:
        """Measure the share of the update's tokens whose ratio the clip acted on."""
        objective, mask = self.objective, self.mask[indices]
        if self.own_loss or "clip_low" in objective.unused():
            return {}
        logprobs = self.batch.old_logprobs.clone()  # a skipped trajectory is not clipped
        logprobs[trained] = self.logprobs[trained]
        ratio = ops.probability_ratio(
            logprobs[indices], self.batch.old_logprobs[indices], mask, objective.ratio, check=False
        )
        bounds = objective.clip_low, objective.clip_high
        shares = clipping(ratio.nan_to_num(1), self.batch.advantages[indices], mask, *bounds)
        low, high = shares.low_negative, shares.high_positive
        if objective.surrogate == "cispo":  # clips its weight whatever the advantage's sign
            low, high = low + shares.low_positive, high + shares.high_negative
        return {"clip/low": low, "clip/high": high, "clip/fraction": low + high}
