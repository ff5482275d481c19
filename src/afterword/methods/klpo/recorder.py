"""What the sampler keeps of its distribution at each token, and how a loss reads it back."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from afterword._support.choices import Correction, RecordKind, Route
from afterword.errors import UsageError
from afterword.objectives import klpo
from afterword.objectives._tensors import check_choice
from afterword.objectives.support import Support, draw_support, uniforms_needed
from afterword.sampling.top_tokens import TopTokens
from afterword.trajectory import SamplerRecord

Tensors = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class OutputLayer:
    """A snapshot of the output head. Its logits are cap * tanh(scale * (W h + b) / cap)."""

    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None

    @property
    def tensors(self) -> Tensors:
        return {"weight": self.weight} | ({} if self.bias is None else {"bias": self.bias})

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(repr((self.scale, self.cap)), self.tensors)[:32]

    def log_softmax(self, hidden: Tensor, temperature: float) -> Tensor:
        raw = F.linear(hidden.to(self.weight), self.weight, self.bias)
        logits = self.scale * raw.to(torch.promote_types(raw.dtype, torch.float32))
        if self.cap is not None:
            logits = self.cap * torch.tanh(logits / self.cap)
        return (logits / temperature).log_softmax(-1)

    def centred_logit(self, hidden: Tensor, actions: Tensor, moments: Tensors) -> Tensor:
        """Return the action's logit less the mean logit under q, before the temperature."""
        logit = ((self.weight[actions] - moments["mu"]) * hidden).sum(-1)
        if self.bias is not None:
            logit = logit + self.bias[actions] - moments["mu_bias"]
        return self.scale * logit


@dataclass(frozen=True)
class Estimator:
    """The way of estimating E_q[log p], KLPO's centring term."""

    correction: Correction = "stratified_safe"
    route: Route = "token"
    budget: int = 32
    head_size: int | None = None

    def __post_init__(self) -> None:
        check_choice("correction", self.correction, Correction)
        check_choice("route", self.route, Route)
        if self.budget < 1:
            raise UsageError(f"budget must be positive; found {self.budget}.")
        if (self.correction, self.route, self.budget) == ("mc", "sequence", 1):
            raise UsageError("The sequence route with mc needs a budget of 2 or more.")

    @property
    def draws(self) -> int:
        """Return how many uniform random numbers each token needs."""
        return uniforms_needed(self.correction, self.budget, self.route)

    def support(self, log_q: Tensor, uniforms: Tensor) -> Support:
        return draw_support(log_q, self.correction, self.budget, uniforms, self.head_size)

    def check_can_read(self, record: SamplerRecord, name: str) -> None:
        """Refuse a record from which this correction and route cannot be computed."""
        only = {"moment": ["moment"], "sparse": [record.correction]}
        readable = only.get(record.kind, ["full", "stratified_safe", "mc", "topk"])
        if self.correction not in (*readable, "binary"):
            raise UsageError(
                f"{name} has a {record.kind} record, which cannot give the correction "
                f"{self.correction}. Use {' or '.join(readable)}, or collect again."
            )
        one_set = record.kind == "sparse" and record.tensors["ids"].shape[1] == 1
        if one_set and self.route == "sequence" and self.correction in ("mc", "stratified_safe"):
            raise UsageError(f"{name} has one set of draws. Collect with the sequence route.")

    def terms(
        self,
        logits: Tensor,
        actions: Tensor,
        log_q_a: Tensor,
        q: Tensor | Support | None,
        uniforms: Tensor,
    ) -> klpo.Terms:
        """Compute the loss's terms.

        `q` is the sampler's log-probs, [N, V], to draw ids from afresh; or stored ids.
        """
        if self.correction == "binary":
            return klpo.binary_terms(logits, actions, log_q_a)
        assert q is not None
        if isinstance(q, Tensor):
            if self.correction == "full":
                return klpo.full_terms(logits, actions, log_q_a, q.to(logits))
            q = self.support(q.to(logits), uniforms)
        terms = klpo.topk_terms if self.correction == "topk" else klpo.sampled_terms
        return terms(logits, actions, log_q_a, q)


@dataclass(frozen=True)
class KLPORecorder:
    """A maker of sampler records, called at each token.

    `moment` and `hidden` need the head that the sampler used.
    """

    kind: RecordKind
    estimator: Estimator
    layer: OutputLayer | None = None

    @property
    def draws(self) -> int:
        return self.estimator.draws if self.kind == "sparse" else 0

    def at_token(self, logits: Tensor, hidden: Tensor | None, uniforms: Tensor) -> Tensors:
        """Return what the record keeps of one decode step, for each sequence."""
        if self.kind == "dense":
            return {"q": logits.softmax(-1)}
        if self.kind == "sparse":
            ids, weights, logprobs = self.estimator.support(logits.log_softmax(-1), uniforms)
            return {"ids": ids.int(), "weights": weights, "logprobs": logprobs}
        assert self.layer is not None and hidden is not None
        if self.kind == "hidden":
            return {"hidden": hidden.to(self.layer.weight)}
        q, bias = logits.softmax(-1), self.layer.bias
        return {"mu": q @ self.layer.weight} | ({} if bias is None else {"mu_bias": q @ bias})

    def record(self, tokens: Sequence[Tensors], vocabulary: int) -> SamplerRecord:
        """Stack one sequence's per-token tensors into its record."""
        return SamplerRecord(
            kind=self.kind,
            tensors={name: torch.stack([x[name] for x in tokens]).cpu() for name in tokens[0]},
            vocabulary=vocabulary,
            head=self.layer.fingerprint if self.layer else "",
            correction=self.estimator.correction if self.kind == "sparse" else "",
        )


@dataclass(frozen=True)
class TopRecorder(TopTokens):
    """A maker of the sparse records of `topk` and `binary` from what a server gives."""

    correction: Correction

    def record(self, tokens: Sequence[Tensors], vocabulary: int) -> SamplerRecord:
        top = super().record(tokens, vocabulary)
        ids, logprobs = (top.tensors[name][:, None] for name in ("ids", "logprobs"))
        tensors = {"ids": ids.int(), "weights": logprobs.exp(), "logprobs": logprobs}
        return replace(top, kind="sparse", tensors=tensors, correction=self.correction)


def made_for(record: SamplerRecord, default: Correction) -> Correction:
    """Return the correction that a record was made for, or `default` if it serves several."""
    return cast(Correction, record.correction) or ("moment" if record.kind == "moment" else default)


def stored_q(tensors: Tensors) -> Tensor | Support | None:
    """Return a dense or sparse record, as `Estimator.terms` takes it."""
    if "ids" in tensors:
        return Support(tensors["ids"].long(), tensors["weights"], tensors["logprobs"])
    return tensors["q"].log() if "q" in tensors else None


def digest_of(text: str, tensors: Tensors) -> str:
    """Return the SHA-256 of a text and of the tensors' names, types, shapes and bytes."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
