"""Choosing KLPO's correction and record for a model, and making its recorder."""

from afterword._support.choices import Correction, RecordKind
from afterword.errors import UsageError
from afterword.methods.klpo.recorder import Estimator, KLPORecorder, OutputLayer, TopRecorder
from afterword.methods.klpo.settings import RecordSettings
from afterword.model.forward.fast import FastPath
from afterword.model.policy import Policy

BUDGETED = ("stratified_safe", "mc", "topk")


def has_plain_head(policy: Policy) -> bool:
    """Say whether the logits are a linear map of a hidden state that the fast path exposes."""
    return isinstance(policy.path, FastPath) and policy.path.shape.cap is None


def has_frozen_head(policy: Policy) -> bool:
    """Say whether the head is plain and does not train. A tied one trains with its embeddings."""
    return has_plain_head(policy) and not any(
        parameter.requires_grad for parameter in policy.model.get_output_embeddings().parameters()
    )


def choose_estimator(
    settings: RecordSettings, default: Correction, head_is_frozen: bool
) -> Estimator:
    """Build the estimator that the settings name, refusing any that would be ignored."""
    correction = settings.correction or default
    if correction == "moment" and not head_is_frozen:
        raise UsageError(
            "moment is exact only for a linear output head that does not train. Give --lora-rank, "
            "or use the correction stratified_safe on hidden records."
        )
    if settings.budget is not None and correction not in BUDGETED:
        raise UsageError(f"budget would be ignored: the correction {correction} draws no ids.")
    if settings.head_size is not None and correction != "stratified_safe":
        raise UsageError("head_size would be ignored: it needs the correction stratified_safe.")
    budget = settings.budget or 32
    estimator = Estimator(correction, settings.klpo_route, budget, settings.head_size)
    if (settings.head_size or 0) >= budget:
        raise UsageError(f"head_size must be below the budget, {budget}.")
    return estimator


class Recording:
    """A run's choice of estimator and record, and the heads that its records will need."""

    def __init__(
        self, policy: Policy, settings: RecordSettings, head_is_frozen: bool, reused: bool
    ) -> None:
        self.policy, self.head_is_frozen = policy, head_is_frozen
        wants_moment = settings.record == "moment" or (head_is_frozen and settings.record is None)
        wants_ids = settings.record == "sparse" or settings.sizes_draws
        # Reuse rebuilds all of q anyway, and drawing ids from it would only add time and noise.
        trained: Correction = "full" if reused and not wants_ids else "stratified_safe"
        default = "moment" if wants_moment else trained
        self.estimator = choose_estimator(settings, default, head_is_frozen)
        self.kind = settings.record or self._smallest_unbiased(reused)
        self.layers: dict[str, OutputLayer] = {}
        self._newest: OutputLayer | None = None
        correction = self.estimator.correction
        needs_all_of_q = self.kind == "sparse" and correction == "full"
        if needs_all_of_q or (self.kind == "moment") != (correction == "moment"):
            raise UsageError(f"A {self.kind} record cannot give the correction {correction}.")
        if self.kind == "hidden" and not isinstance(policy.path, FastPath):
            raise UsageError("A hidden record needs the fast path. Use dense or sparse.")

    def recorder(self) -> KLPORecorder:
        """Return a recorder for the policy's weights as they are now."""
        if self.kind in ("moment", "hidden") and not (self._newest and self.head_is_frozen):
            self._newest = output_layer(self.policy, as_sampled=self.kind == "hidden")
        if self._newest:  # the learner forgets a head that no rollout of a step used
            self.layers[self._newest.fingerprint] = self._newest
        return KLPORecorder(self.kind, self.estimator, self._newest)

    def held_bytes(self, tokens: int, ages: int) -> int:
        """Count a step's records, and the heads for rollouts of so many steps."""
        policy = self.policy
        if self.kind in ("sparse", "dense"):
            numbers = (
                3 * self.estimator.budget if self.kind == "sparse" else policy.codec.vocabulary
            )
            return 4 * numbers * tokens
        rows = tokens + policy.codec.vocabulary * (1 if self.head_is_frozen else ages)
        return rows * policy.width * (4 if self.kind == "moment" else policy.dtype.itemsize)

    def top_recorder(self) -> TopRecorder:
        """Return a recorder that a server can supply. `binary` reads none of its ids."""
        correction = self.estimator.correction
        return TopRecorder(self.estimator.budget if correction == "topk" else 1, correction)

    def _smallest_unbiased(self, reused: bool) -> RecordKind:
        """Choose the smallest kind of record that keeps the gradient unbiased.

        Ids that were drawn once are unbiased for one update, so reuse must draw afresh.
        """
        correction = self.estimator.correction
        if correction == "moment":
            return "moment"
        if correction == "full" or (reused and self.estimator.draws):
            return "hidden" if isinstance(self.policy.path, FastPath) else "dense"
        return "sparse"


def output_layer(policy: Policy, as_sampled: bool) -> OutputLayer:
    """Copy the head: its master weights, or the working form that the sampler uses."""
    path = policy.path
    assert isinstance(path, FastPath)
    with policy.fixed_weights():
        head = path.head
        parts = (head.weight, head.bias) if as_sampled else (head.layer.weight, head.layer.bias)
        dtype = head.dtype if as_sampled else head.precise  # a frozen head may be bfloat16
        weight, bias = (
            x if x is None else x.detach()[: path.vocabulary].to(dtype, copy=True) for x in parts
        )
    assert weight is not None
    return OutputLayer(weight, bias, path.shape.scale, path.shape.cap)
