"""One KLPO update: from stored records and the policy's outputs to micro-batch losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from afterword.diagnostics import effective_sample_size
from afterword.engine.batch import BatchLoss, TrainBatch
from afterword.engine.engine import Engine
from afterword.methods.common.reference_kl import ReferenceKL
from afterword.methods.klpo.buffer import Entry
from afterword.methods.klpo.recorder import Estimator, OutputLayer, Tensors, stored_q
from afterword.methods.klpo.settings import KLPOSettings
from afterword.model.backends.transfers import precise
from afterword.model.paths import Outputs
from afterword.objectives import kl_estimate
from afterword.objectives.klpo import Terms, moment_terms, row_losses
from afterword.rollouts.summary import Metrics
from afterword.trajectory import SamplerRecord, Trajectory, padded

CHUNK_LOGITS = 2**25  # in float32 at one time, with their gradient
_ENTROPY_AT_BETA_1 = 15.0  # nats a completion; above it, an automatic β falls


@dataclass
class KLPOLoss:
    """The KLPO loss of one update, computed a micro-batch at a time."""

    engine: Engine
    entries: Sequence[Entry]
    batch: TrainBatch
    estimator: Estimator
    settings: KLPOSettings
    layer_of: Callable[[str], OutputLayer]
    reference_kl: ReferenceKL | None
    seed: tuple[int, ...]
    teacher_logprobs: Tensor | None = None  # [B, T]

    def backward(self) -> None:
        """Accumulate the loss's gradient, and keep what the metrics need."""
        batch = self.batch
        self.logprobs, self.kls = batch.zeros(), batch.zeros()
        self.total = batch.zeros(1)
        self.sampler_logprobs = batch.table(lambda rollout: rollout.sampler_logprobs)
        sums = self.logprobs, self.kls, self.total
        loss = BatchLoss(self.engine.policy.outputs, self._loss, sums)
        self.engine.forward_backward(batch.trajectories, loss)

    def rollout_kls(self) -> list[float]:
        """Return each rollout's KL(sampler || policy), per token."""
        return (self.kls.sum(1) / self.batch.mask.sum(1)).tolist()

    def metrics(self, is_fresh: bool) -> Metrics:
        mask = self.batch.mask
        metrics: Metrics = {
            "loss": self.total.item(),
            "replay/kl": float(self.kls[mask].mean()),
            "replay/age": fmean(map(self._age, self.entries)),
            "replay/beta": self._fresh_beta,
            "replay/uses": fmean(entry.uses for entry in self.entries),
            "replay/ess": None,
        }
        if self._needs_logprobs and self.logprobs.isfinite().all():
            sample_size = effective_sample_size(self.logprobs, self.sampler_logprobs, mask)
            metrics["replay/ess"] = sample_size.share
            if is_fresh:
                gaps = (self.logprobs - self.sampler_logprobs)[mask].abs()
                metrics |= {"mismatch/max": float(gaps.max()), "mismatch/mean": float(gaps.mean())}
            if self.reference_kl:
                metrics |= self.reference_kl.metrics(self.logprobs, list(range(len(mask))))
        return metrics

    @property
    def _needs_logprobs(self) -> bool:
        cancels = self.estimator.correction == "moment" and self.estimator.route == "sequence"
        return self._has_penalty or not cancels

    @property
    def _has_penalty(self) -> bool:
        return bool(self.reference_kl) or self.teacher_logprobs is not None

    def _age(self, entry: Entry) -> int:
        return max(self.engine.policy.version - entry.rollout.version, 0)

    def _beta(self, entry: Entry) -> float:
        """Return a rollout's β. n steps that each aim at q · exp(A / β) reach q · exp(n A / β)."""
        steps = 1 + self._age(entry) if self.settings.klpo.klpo_beta_decay else 1
        return self._fresh_beta / steps

    @cached_property
    def _fresh_beta(self) -> float:
        """Return β at age 0. One that keeps a confident policy stable stalls an uncertain one."""
        if self.settings.klpo.klpo_beta != "auto":
            return self.settings.klpo.klpo_beta
        entropy = -fmean(sum(entry.rollout.sampler_logprobs) for entry in self.entries)
        return (_ENTROPY_AT_BETA_1 / max(entropy, _ENTROPY_AT_BETA_1)) ** 2

    def _loss(self, part: list[int], outputs: Outputs) -> Tensor:
        mask, entries = self.batch.mask[part], [self.entries[index] for index in part]
        rollouts = [entry.rollout for entry in entries]
        log_q_a = self.sampler_logprobs[part][mask]
        actions = torch.tensor([t for x in rollouts for t in x.action_ids], device=mask.device)
        if self.estimator.correction == "moment":
            terms = self._moment_terms(rollouts, outputs, actions, log_q_a)
        else:
            terms = self._chunked_terms(part, outputs, actions, log_q_a)
        advantages = log_q_a.new_tensor([entry.advantage for entry in entries])
        owners, betas = mask.nonzero()[:, 0], log_q_a.new_tensor(list(map(self._beta, entries)))
        loss = row_losses(terms, log_q_a, advantages, owners, self.estimator.route, betas).sum()
        gaps = terms.gaps.mean(1)
        if terms.logprobs is None:  # l + k is centred under q, and its variance is about twice k
            self.kls[part] = padded(gaps.square() / 2, mask)
        else:
            logprobs = padded(terms.logprobs, mask)
            self.logprobs[part] = logprobs.detach()
            self.kls[part] = padded(gaps - (terms.logprobs.detach() - log_q_a), mask)
            if kl := self.reference_kl:
                reference, weights = kl.logprobs[part], kl.weights[part]
                penalty = kl_estimate(logprobs, reference, mask, "k2", weights=weights, check=False)
                loss = loss + (self.settings.kl.kl_coef or 0.0) * penalty.sum()
            teacher = self.teacher_logprobs
            if teacher is not None:
                penalty = kl_estimate(logprobs, teacher[part], mask, "k2", check=False)
                loss = loss + self.settings.teaching.teacher_coef * penalty.sum()
        self.total += loss.detach() / len(self.entries)
        return loss / len(self.entries)

    def _moment_terms(
        self, rollouts: list[Trajectory], outputs: Outputs, actions: Tensor, log_q_a: Tensor
    ) -> Terms:
        assert outputs.hidden is not None
        records, temperature = _records(rollouts), rollouts[0].temperature
        moments = _concatenated(records, actions.device)
        centred = self.layer_of(records[0].head).centred_logit(outputs.hidden, actions, moments)
        entropies = log_q_a.new_tensor([h for x in rollouts for h in x.sampler_entropies])
        log_p_a = None
        if self._needs_logprobs:
            with torch.set_grad_enabled(self._has_penalty):
                log_p_a = outputs.score(actions, temperature, False).logprobs
        return moment_terms(centred / temperature, log_q_a, entropies, log_p_a)

    def _chunked_terms(
        self, part: list[int], outputs: Outputs, actions: Tensor, log_q_a: Tensor
    ) -> Terms:
        """Compute the loss's terms from logits, a chunk of tokens at a time.

        With several chunks, each is recomputed in the backward pass, so no logits are kept.
        """
        rollouts = [self.batch.trajectories[index] for index in part]
        records, temperature = _records(rollouts), rollouts[0].temperature
        tensors = _concatenated(records, actions.device)
        lengths = [len(rollout.action_ids) for rollout in rollouts]
        heads = [x.head for x, length in zip(records, lengths, strict=True) for _ in range(length)]
        draws = [
            np.random.default_rng((*self.seed, index)).random((length, self.estimator.draws))
            for index, length in zip(part, lengths, strict=True)
        ]
        uniforms = precise(torch.from_numpy(1 - np.concatenate(draws)), actions.device)

        def terms_of(span: slice) -> Terms:
            q = stored_q({name: tensor[span] for name, tensor in tensors.items()})
            if "hidden" in tensors and self.estimator.correction != "binary":
                q = self._sampler_log_softmax(tensors["hidden"][span], heads[span], temperature)
            logits = outputs.logits(span) / temperature
            return self.estimator.terms(logits, actions[span], log_q_a[span], q, uniforms[span])

        size = max(1, CHUNK_LOGITS // records[0].vocabulary)
        if len(actions) <= size:
            return terms_of(slice(None))
        spans = (slice(start, start + size) for start in range(0, len(actions), size))
        chunks = [checkpoint(terms_of, span, use_reentrant=False) for span in spans]
        return Terms(*map(torch.cat, zip(*chunks, strict=True)))

    def _sampler_log_softmax(self, hidden: Tensor, heads: list[str], temperature: float) -> Tensor:
        """Rebuild the sampler's log-probs from its hidden states and the head that it had then."""
        runs = [(head, len(list(same))) for head, same in groupby(heads)]
        parts = zip(runs, hidden.split([length for _, length in runs]), strict=True)
        return torch.cat(
            [self.layer_of(head).log_softmax(x, temperature) for (head, _), x in parts]
        )


def _records(rollouts: list[Trajectory]) -> list[SamplerRecord]:
    return [rollout.record for rollout in rollouts if rollout.record is not None]


def _concatenated(records: list[SamplerRecord], device: torch.device) -> Tensors:
    names = records[0].tensors
    return {name: torch.cat([x.tensors[name] for x in records]).to(device) for name in names}
