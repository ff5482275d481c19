"""A teacher: another model, with the same vocabulary, that grades the policy's samples."""

import copy
import math
from typing import Any

from torch import Tensor, nn

from afterword.chat.codec import Codec
from afterword.engine.batch import TrainBatch
from afterword.errors import UsageError
from afterword.methods.common.setup import RolloutSetup
from afterword.model.io.loading import load_policy
from afterword.model.packing import distinct_tokens
from afterword.model.policy import Policy
from afterword.model.precision.frozen import frozen_checksum
from afterword.rollouts.summary import Metrics
from afterword.runs import migrations
from afterword.settings.online import OnlineSettings
from afterword.training.method import Context
from afterword.training.models import frozen_settings
from afterword.trajectory import Trajectory, rows_of


class Teacher:
    """A frozen model that reads the policy's own ids. Each process holds all of it."""

    def __init__(
        self, source: object, settings: OnlineSettings, setup: RolloutSetup, context: Context
    ) -> None:
        self.name = source if isinstance(source, str) else type(source).__name__
        self.engine, self.stopwatch, student = context.engine, context.stopwatch, setup.policy
        self._source, self._settings = source, settings
        if isinstance(source, nn.Module):
            source = _frozen_view(source, student)
        self.policy = context.load_frozen(source).requires_grad_(False)
        self._check_vocabulary(student.codec)
        for task in (*setup.training, *setup.held_out):
            self._check_length(max(len(x.ids) for x in task.prompts) + task.sampling.max_new_tokens)
        self._identity = None if context.is_dry_run else _identity(self.policy)

    def logprobs(self, batch: TrainBatch) -> Tensor:
        """Compute the teacher's [B, T] log-probs of a batch's actions."""
        self.check_can_read(batch.trajectories)
        with self.stopwatch("teacher"):
            return self.engine.measure(batch, policy=self.policy)[0]

    def metrics(self, logprobs: Tensor, batch: TrainBatch) -> Metrics:
        """Estimate KL(sampler || teacher) per token, from those log-probs."""
        gaps = batch.table(lambda trajectory: trajectory.sampler_logprobs) - logprobs
        return {"teacher/kl": float(gaps[batch.mask].mean()), **tokens_read(batch.trajectories)}

    def check_can_read(self, trajectories: list[Trajectory]) -> None:
        self._check_length(max(len(x.prompt_ids + x.response_ids) for x in rows_of(trajectories)))

    def state(self) -> dict[str, Any]:
        return {"teacher": self._identity}

    def restore(self, state: dict[str, Any]) -> None:
        if state.get("teacher") != self._identity and not self._is_merged_form(state):
            raise UsageError(
                f"Cannot resume: {self.name} is not the teacher that this run began with. "
                "Restore it, or start a new run in another --out."
            )

    def _is_merged_form(self, state: dict[str, Any]) -> bool:
        """Check against the teacher's merged weights, of which earlier releases took a checksum."""
        if not isinstance(self._source, str):
            return False
        merged = frozen_settings(self._settings, migrations.merged_teacher(self._source))
        policy = load_policy(merged.replace(precision="fp32")).requires_grad_(False)
        return state.get("teacher") == _identity(policy)

    def _check_vocabulary(self, student: Codec) -> None:
        codec = self.policy.codec
        ours, theirs = student.tokenizer.get_vocab(), codec.tokenizer.get_vocab()
        if student.vocabulary != codec.vocabulary:
            found = f"it has {codec.vocabulary:,} tokens, and the model {student.vocabulary:,}"
        elif others := [
            (i, x) for x, i in ours.items() if i < codec.vocabulary and theirs.get(x) != i
        ]:
            found = "id {} is {!r:.40} for the model, and not for the teacher".format(*min(others))
        else:
            return
        raise UsageError(
            f"The teacher {self.name} has another vocabulary: {found}. Choose a teacher with the "
            "model's tokenizer; or generate replies with this one, and train with --algorithm sft."
        )

    def _check_length(self, tokens: float) -> None:
        if tokens > (limit := self.policy.codec.context_length or math.inf):
            raise UsageError(
                f"The teacher {self.name} reads {limit} tokens at most, and a sample can have "
                f"{tokens}. Lower max_new_tokens, max_prompt_tokens or max_episode_tokens."
            )


def tokens_read(trajectories: list[Trajectory]) -> Metrics:
    """Count what a teacher reads of a batch, with each distinct prefix once."""
    return {"tokens/teacher": distinct_tokens(rows_of(trajectories))}


def _identity(policy: Policy) -> dict[str, Any]:
    """Checksum the weights too, which loading does only for a model that trains."""
    checksum = frozen_checksum(policy.model, policy.origin.precision)
    return policy.identity() | {"frozen weights": checksum}


def _frozen_view(model: nn.Module, student: Policy) -> nn.Module:
    """Copy a caller's model, so that it stays as it is. Only weights that train take new memory."""
    trained = {id(p) for p in student.parameters() if p.requires_grad}
    views = {
        id(p): nn.Parameter(p.detach().clone() if id(p) in trained else p.detach(), False)
        for p in model.parameters()
    }
    return copy.deepcopy(model, views)
