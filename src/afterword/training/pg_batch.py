"""One batch of a policy-gradient method: its advantages, and the loss of each of its updates."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from afterword import objectives as ops
from afterword.containment import contained
from afterword.diagnostics import clipping
from afterword.errors import UsageError
from afterword.policy.paths import Scores
from afterword.rollouts.summary import Metrics, mean
from afterword.training.anchor import Anchor
from afterword.training.method import Update
from afterword.training.passes import Passes
from afterword.trajectory import padded
from afterword.user_code import Signature, describe, name_of

if TYPE_CHECKING:
    from afterword.training.pg_learner import PolicyGradient


class BatchTables:
    """One batch's [B, T] tables, from before its first update until after its last."""

    def __init__(self, learner: "PolicyGradient", passes: Passes, plan: list[list[int]]) -> None:
        self.learner, self.passes, self.mask = learner, passes, passes.mask
        self.objective = objective = learner.objective
        self.anchor = learner.reference and Anchor(
            learner.reference, passes, learner.thinking, learner.settings.think_kl_weight
        )
        self.sampler_logprobs = passes.table(lambda row: row.sampler_logprobs)
        self.history: list[Metrics] = []

        everything = range(len(passes.rows))
        self.kl_is_reward = bool(objective.kl_coef) and objective.kl_placement == "reward"
        self.old_logprobs, self.values, self.known = passes.zeros(), None, set[int]()
        if learner.critic or self.kl_is_reward or learner.own_loss:
            critics = [learner.critic] if learner.critic else []
            self.old_logprobs, *values = passes.measure(learner.policy, everything, *critics)
            self.values, self.known = values[0] if values else None, set(everything)
        self.advantages, self.returns = self._advantages()

        # With no other term in the loss, a row of zero advantage has a gradient of zero.
        kl_is_loss = objective.kl_coef and not self.kl_is_reward
        all_matter = kl_is_loss or objective.entropy_coef or learner.critic or learner.own_loss
        self.matters = [bool(all_matter or any_) for any_ in self.advantages.any(1).tolist()]
        # The first update finds its own old log-probs; the other rows' must be taken before it.
        later = {i for part in plan[1:] for i in part if self.matters[i]} - {*plan[0]} - self.known
        if later:
            self.old_logprobs += passes.measure(learner.policy, sorted(later))[0]
            self.known |= later

    def update(self, indices: list[int]) -> Update:
        passes, objective = self.passes, self.objective
        # Skipped rows still count in the denominator.
        self.weights = passes.zeros()
        self.weights[indices] = ops.token_weights(
            self.mask[indices],
            objective.aggregation,
            norm_len=objective.norm_len,
            dtype=passes.dtype,
        )
        trained = [index for index in indices if self.matters[index]]
        self.logprobs, self.totals = passes.zeros(), passes.zeros().new_zeros(2)
        own = self._own_loss(indices) if self.learner.own_loss else None
        forward = partial(passes.policy, entropy=bool(objective.entropy_coef))
        yield from passes.losses(trained, partial(self._loss, own), forward)
        passes.processes.sum([self.logprobs, self.totals])
        unknown = [index for index in trained if index not in self.known]
        self.old_logprobs[unknown] = self.logprobs[unknown]
        self.known.update(unknown)
        loss, value_loss = self.totals.tolist()
        self.history.append(
            {"loss": loss + (own[0] if own else 0), "tokens/trained": int(self.mask[trained].sum())}
            | ({"value/loss": value_loss} if self.learner.critic else {})
            | self._clipping(indices, trained)
        )

    def metrics(self) -> Metrics:
        metrics = {name: mean(update[name] for update in self.history) for name in self.history[0]}
        metrics["tokens/trained"] = sum(update["tokens/trained"] for update in self.history)
        if known := sorted(self.known):
            gaps = (self.old_logprobs - self.sampler_logprobs)[known][self.mask[known]].abs()
            metrics |= {"mismatch/max": float(gaps.max()), "mismatch/mean": float(gaps.mean())}
        if self.anchor:
            metrics |= self.anchor.metrics(self.old_logprobs, known)
        if self.values is not None and self.returns is not None:
            explained = ops.explained_variance(self.values, self.returns, self.mask)
            metrics["value/explained_variance"] = explained
        return metrics

    def _advantages(self) -> tuple[Tensor, Tensor | None]:
        """In float64 on the host: they are few numbers, and rewards may differ in a far digit."""
        objective, rows, mask = self.objective, self.passes.rows, self.mask.cpu()
        rewards = torch.tensor([row.reward for row in rows], dtype=torch.float64)
        groups = torch.tensor([row.group for row in rows])
        penalties = self.passes.zeros()
        if self.anchor and self.kl_is_reward:
            penalties = ops.kl_in_reward(
                penalties,
                self.old_logprobs,
                self.anchor.logprobs,
                self.mask,
                objective.kl_estimator,
                objective.kl_coef,
                weights=self.anchor.weights,
            )
        penalties = penalties.cpu().double()
        values = None if self.values is None else self.values.cpu().double()
        advantages, returns = self.learner.credit(rewards, groups, mask, penalties, values)
        like = self.old_logprobs
        return advantages.to(like), None if returns is None else returns.to(like)

    def _inputs(self, part: list[int], logprobs: Tensor) -> dict[str, Any]:
        is_known = part[0] in self.known  # true of all of an update's rows, or of none
        return {
            "logprobs": logprobs,
            "old_logprobs": self.old_logprobs[part] if is_known else logprobs.detach(),
            "advantages": self.advantages[part],
            "response_mask": self.mask[part],
            "ref_logprobs": self.anchor.logprobs[part] if self.anchor else None,
            "rollout_logprobs": self.sampler_logprobs[part],
            "kl_weights": self.anchor.weights[part] if self.anchor else None,
        }

    def _loss(self, own: tuple[float, Tensor] | None, part: list[int], scores: Scores) -> Tensor:
        objective, mask, weights = self.objective, self.mask[part], self.weights[part]
        logprobs = padded(scores.logprobs, mask)
        self.logprobs[part] = logprobs.detach()
        terms = -objective.entropy_coef * padded(scores.entropies, mask)
        if own is None:
            terms = terms + ops.token_losses(objective, **self._inputs(part, logprobs), check=False)
        if self.learner.critic and self.values is not None and self.returns is not None:
            rows = [self.passes.rows[index] for index in part]
            values = padded(self.learner.critic(scores, rows), mask)
            errors = ops.value_loss(
                values,
                self.values[part],
                self.returns[part],
                mask,
                clip=objective.value_clip,
                check=False,
            )
            self.totals[1] += (errors.detach() * weights).sum()
            terms = terms + objective.value_coef * errors
        loss = (terms * weights).sum()
        self.totals[0] += loss.detach()
        return loss if own is None else loss + (logprobs * own[1][part]).sum()

    def _own_loss(self, indices: list[int]) -> tuple[float, Tensor]:
        """The user's loss on the whole minibatch, and its gradient on each log-prob.

        Micro-batches then only carry that gradient back, so any way of averaging stays exact.
        """
        function = self.learner.own_loss
        assert function is not None
        current = self.old_logprobs
        if self.history:
            (current,) = self.passes.measure(self.learner.policy, indices)
        logprobs = current[indices].requires_grad_()
        slopes = self.passes.zeros()
        try:
            kl_coef = 0.0 if self.kl_is_reward else self.objective.kl_coef
            offered = self._inputs(indices, logprobs) | {"kl_coef": kl_coef}
            with contained():
                loss = function(**Signature(function).select(offered))
            (slopes[indices],) = torch.autograd.grad(loss, logprobs)
        except Exception as error:
            raise UsageError(
                f"The loss {name_of(function)} failed: {describe(error)}. It must return a scalar "
                "that depends on logprobs."
            ) from error
        return loss.item(), torch.where(self.mask, slopes, 0.0)

    def _clipping(self, indices: list[int], trained: list[int]) -> Metrics:
        """The share of the update's tokens whose ratio the clip acted on."""
        objective, mask = self.objective, self.mask[indices]
        if self.learner.own_loss or "clip_low" in objective.unused():
            return {}
        logprobs = self.old_logprobs.clone()  # a skipped row is not clipped
        logprobs[trained] = self.logprobs[trained]
        ratio = ops.probability_ratio(
            logprobs[indices], self.old_logprobs[indices], mask, objective.ratio, check=False
        )
        bounds = objective.clip_low, objective.clip_high
        shares = clipping(ratio.nan_to_num(1), self.advantages[indices], mask, *bounds)
        low, high = shares.low_negative, shares.high_positive
        if objective.surrogate == "cispo":  # clips its weight whatever the advantage's sign
            low, high = low + shares.low_positive, high + shares.high_negative
        return {"clip/low": low, "clip/high": high, "clip/fraction": low + high}
