"""One KLPO update: from stored records and the policy's outputs to micro-batch losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from afterword.diagnostics import effective_sample_size
from afterword.methods.klpo.buffer import Entry
from afterword.methods.klpo.recorder import Estimator, OutputLayer, Tensors, stored_q
from afterword.model.backends.float64 import precise
from afterword.model.paths import Outputs
from afterword.objectives import kl_estimate
from afterword.objectives.klpo import Terms, moment_terms, row_losses
from afterword.rollouts.summary import Metrics
from afterword.training.micro_batches import MicroBatcher
from afterword.training.reference_kl import ReferenceKL
from afterword.trajectory import SamplerRecord, Trajectory, padded

CHUNK_LOGITS = 2**25  # in float32 at one time, with their gradient


@dataclass
class KLPOLoss:
    entries: Sequence[Entry]
    batcher: MicroBatcher
    estimator: Estimator
    beta: float
    layer_of: Callable[[str], OutputLayer]
    reference_kl: ReferenceKL | None
    kl_coef: float
    seed: tuple[int, ...]

    def backward(self) -> None:
        batcher = self.batcher
        self.logprobs, self.kls, self.total = (
            batcher.zeros(),
            batcher.zeros(),
            batcher.zeros().new_zeros(1),
        )
        self.sampler_logprobs = batcher.table(lambda row: row.sampler_logprobs)
        batcher.backward(range(len(self.entries)), self._loss, batcher.policy.outputs)
        batcher.processes.sum([self.logprobs, self.kls, self.total])

    def row_kls(self) -> list[float]:
        """Each row's KL(sampler || policy), per token."""
        return (self.kls.sum(1) / self.batcher.mask.sum(1)).tolist()

    def metrics(self, is_fresh: bool) -> Metrics:
        mask, version = self.batcher.mask, self.batcher.policy.version
        metrics: Metrics = {
            "loss": self.total.item(),
            "replay/kl": float(self.kls[mask].mean()),
            "replay/age": float(
                np.mean([max(version - row.version, 0) for row in self.batcher.rows])
            ),
            "replay/uses": float(np.mean([entry.uses for entry in self.entries])),
            "replay/ess": None,
        }
        if self._needs_logprobs and self.logprobs.isfinite().all():
            metrics["replay/ess"] = effective_sample_size(
                self.logprobs, self.sampler_logprobs, mask
            ).share
            if is_fresh:
                gaps = (self.logprobs - self.sampler_logprobs)[mask].abs()
                metrics |= {"mismatch/max": float(gaps.max()), "mismatch/mean": float(gaps.mean())}
            if self.reference_kl:
                metrics |= self.reference_kl.metrics(self.logprobs, list(range(len(mask))))
        return metrics

    @property
    def _needs_logprobs(self) -> bool:
        estimator = self.estimator
        return bool(self.reference_kl) or (estimator.correction, estimator.route) != (
            "moment",
            "sequence",
        )

    def _loss(self, part: list[int], outputs: Outputs) -> Tensor:
        mask, rows = self.batcher.mask[part], [self.batcher.rows[index] for index in part]
        log_q_a = self.sampler_logprobs[part][mask]
        actions = torch.tensor([t for row in rows for t in row.action_ids], device=mask.device)
        if self.estimator.correction == "moment":
            terms = self._moment_terms(rows, outputs, actions, log_q_a)
        else:
            terms = self._chunked_terms(part, outputs, actions, log_q_a)
        rewards = [
            (row.reward or 0.0) - self.entries[i].baseline
            for i, row in zip(part, rows, strict=True)
        ]
        owners = mask.nonzero()[:, 0]
        loss = row_losses(
            terms, log_q_a, log_q_a.new_tensor(rewards), owners, self.estimator.route, self.beta
        ).sum()
        gaps = terms.gaps.mean(1)
        if terms.logprobs is None:  # l + k is centred under q, and its variance is about twice k
            self.kls[part] = padded(gaps.square() / 2, mask)
        else:
            logprobs = padded(terms.logprobs, mask)
            self.logprobs[part] = logprobs.detach()
            self.kls[part] = padded(gaps - (terms.logprobs.detach() - log_q_a), mask)
            if self.reference_kl:
                reference, weights = (
                    self.reference_kl.logprobs[part],
                    self.reference_kl.weights[part],
                )
                pulls = kl_estimate(logprobs, reference, mask, "k2", weights=weights, check=False)
                loss = loss + self.kl_coef * pulls.sum()
        self.total += loss.detach() / len(self.entries)
        return loss / len(self.entries)

    def _moment_terms(
        self, rows: list[Trajectory], outputs: Outputs, actions: Tensor, log_q_a: Tensor
    ) -> Terms:
        assert outputs.hidden is not None
        records, temperature = _records(rows), rows[0].temperature
        moments = _joined(records, actions.device)
        centred = self.layer_of(records[0].head).centred_logit(outputs.hidden, actions, moments)
        entropies = log_q_a.new_tensor([x for row in rows for x in row.sampler_entropies])
        log_p_a = None
        if self._needs_logprobs:
            with torch.set_grad_enabled(bool(self.reference_kl)):
                log_p_a = outputs.score(actions, temperature, False).logprobs
        return moment_terms(centred / temperature, log_q_a, entropies, log_p_a)

    def _chunked_terms(
        self, part: list[int], outputs: Outputs, actions: Tensor, log_q_a: Tensor
    ) -> Terms:
        """Beyond one chunk, each is computed again in the backward pass, and none is kept."""
        rows = [self.batcher.rows[index] for index in part]
        records, temperature = _records(rows), rows[0].temperature
        tensors = _joined(records, actions.device)
        heads = [
            record.head for row, record in zip(rows, records, strict=True) for _ in row.action_ids
        ]
        draws = [
            1
            - np.random.default_rng((*self.seed, index)).random(
                (len(row.action_ids), self.estimator.draws)
            )
            for index, row in zip(part, rows, strict=True)
        ]
        uniforms = precise(torch.from_numpy(np.concatenate(draws)), actions.device)

        def terms_of(span: slice) -> Terms:
            q = stored_q({name: tensor[span] for name, tensor in tensors.items()})
            if "hidden" in tensors and self.estimator.correction != "binary":
                q = self._rebuilt(tensors["hidden"][span], heads[span], temperature)
            logits = outputs.logits(span) / temperature
            return self.estimator.terms(logits, actions[span], log_q_a[span], q, uniforms[span])

        size = max(1, CHUNK_LOGITS // records[0].vocabulary)
        if len(actions) <= size:
            return terms_of(slice(None))
        spans = (slice(start, start + size) for start in range(0, len(actions), size))
        chunks = [checkpoint(terms_of, span, use_reentrant=False) for span in spans]
        return Terms(*map(torch.cat, zip(*chunks, strict=True)))

    def _rebuilt(self, hidden: Tensor, heads: list[str], temperature: float) -> Tensor:
        """The sampler's log-probs, from its hidden states and the head that it had then."""
        runs = [(head, len(list(same))) for head, same in groupby(heads)]
        parts = zip(runs, hidden.split([length for _, length in runs]), strict=True)
        return torch.cat(
            [self.layer_of(head).log_softmax(x, temperature) for (head, _), x in parts]
        )


def _records(rows: list[Trajectory]) -> list[SamplerRecord]:
    return [row.record for row in rows if row.record is not None]


def _joined(records: list[SamplerRecord], device: torch.device) -> Tensors:
    names = records[0].tensors
    return {
        name: torch.cat([record.tensors[name] for record in records]).to(device) for name in names
    }
