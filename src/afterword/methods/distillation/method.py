"""On-policy distillation: its source, its learner and its evaluation."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from afterword.engine.batch import BatchLoss, TrainBatch
from afterword.engine.engine import Engine
from afterword.methods.common.online import OnlineSource
from afterword.methods.common.setup import RolloutSetup
from afterword.methods.common.teacher import Teacher, tokens_read
from afterword.methods.distillation.head_kl import summed_kl
from afterword.methods.distillation.settings import DistillSettings
from afterword.model.paths import Actions, Outputs
from afterword.rollouts.evaluation import evaluation_metrics
from afterword.rollouts.summary import Metrics
from afterword.training.method import Context, Learner, Method, StepBatch
from afterword.trajectory import Trajectory

_OF_A_REWARD = re.compile(r"(tasks/[^/]+/)?(reward\b|groups/|length/correlation)")


class Distillation(Learner):
    """A learner that minimises KL(policy || teacher), averaged over the sampled positions."""

    def __init__(self, engine: Engine, teacher: Teacher, settings: DistillSettings) -> None:
        self.policy, self.teacher, self.models = engine.policy, teacher, [teacher.policy]
        self.engine, self.settings = engine, settings

    def learn(self, trajectories: list[Trajectory], step: int) -> Metrics:
        trajectories = _finished(trajectories)
        if not trajectories:
            return {"loss": None, "teacher/kl": None, "tokens/trained": 0}
        kl, actions = self._backward(trajectories)
        self.engine.optim_step()
        return {"loss": kl, "teacher/kl": kl, "tokens/trained": actions} | tokens_read(trajectories)

    def evaluate(self, trajectories: list[Trajectory]) -> Metrics:
        """Summarise a task's held-out samples, and measure the KL from the teacher there."""
        kl = None
        if finished := _finished(trajectories):
            with torch.no_grad():
                kl, _ = self._backward(finished)
        return _measured(evaluation_metrics(trajectories), self.settings) | {"teacher/kl": kl}

    def extra_bytes(self, actions: int) -> int:
        """Count a chunk of the teacher's logits. The policy's own are in the plan already."""
        logits = actions * self.policy.codec.vocabulary
        return 4 * min(logits, self.policy.path.backend.matmul_logits)

    def state(self) -> dict[str, Any]:
        return self.teacher.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.teacher.restore(state)

    def _backward(self, trajectories: list[Trajectory]) -> tuple[float, int]:
        """Add the mean KL's gradient, unless autograd is off. Return it, and the actions' count."""
        teacher, batch = self.teacher, TrainBatch(trajectories, self.policy)
        actions, total = int(batch.mask.sum()), batch.zeros(1)
        teacher.check_can_read(trajectories)

        def forward(part: list[Trajectory]) -> tuple[Outputs, Outputs]:
            # The teacher goes first, so that its activations are gone before the policy's are made.
            with torch.no_grad(), teacher.stopwatch("teacher"):
                graded = teacher.policy.outputs(part)
            return self.policy.outputs(part), graded

        def teacher_logits(graded: Outputs, actions: Actions) -> Tensor:
            with teacher.stopwatch("teacher"):
                return graded.logits(actions)

        def loss(_: list[int], both: tuple[Outputs, Outputs]) -> Tensor:
            logits = partial(teacher_logits, both[1])
            temperature = self.settings.sampling.temperature
            value = summed_kl(self.policy, both[0], logits, temperature) / actions
            total.add_(value.detach())
            return value

        with teacher.policy.fixed_weights():
            self.engine.forward_backward(trajectories, BatchLoss(forward, loss, [total]))
        return total.item(), actions


class DistillSource(OnlineSource):
    """A source of samples that need no reward."""

    settings: DistillSettings

    def batch(self, step: int) -> StepBatch:
        batch = super().batch(step)
        return replace(batch, metrics=_measured(batch.metrics, self.settings))


def _finished(trajectories: list[Trajectory]) -> list[Trajectory]:
    """Leave out the episodes that failed."""
    return [x for x in trajectories if "failure" not in x.notes and x.action_ids]


def _measured(metrics: Metrics, settings: DistillSettings) -> Metrics:
    """Drop the metrics of a reward, if there is none."""
    if settings.is_scored:
        return metrics
    return {name: value for name, value in metrics.items() if not _OF_A_REWARD.match(name)}


def build(settings: DistillSettings, context: Context) -> Method:
    setup = RolloutSetup(settings, context, needs_reward=False)
    teacher = Teacher(settings.teaching.teacher, settings, setup, context)
    source = DistillSource(settings, setup)
    if settings.is_scored:
        source.description += " The reward is only measured: the loss is the KL from the teacher."
    learner = Distillation(context.engine, teacher, settings)
    return Method(setup.policy, source, learner, setup.evaluation(learner.evaluate), {})
