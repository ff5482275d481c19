"""Build a run's method with its plan: for real, or as a dry run that loads no weights."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from afterword._support.generators import kept_generators
from afterword._support.terminal import messages
from afterword.distributed.group import ProcessGroup
from afterword.model.io.loading import load_policy
from afterword.model.io.training_spec import TrainingSpec
from afterword.model.policy import Policy
from afterword.rewards.workers import closing_workers
from afterword.settings.model import ModelSettings
from afterword.settings.training import TrainSettings
from afterword.training import models
from afterword.training.method import Context, Method
from afterword.training.plan.planner import Plan
from afterword.training.plan.target import Target
from afterword.training.run_spec import RunSpec

log = logging.getLogger(__name__)

Build = Callable[[Any, Context], Method]

_TRAINED_COPIES = 5  # a weight, its gradient, AdamW's two moments, and perhaps a reference


@dataclass
class MethodBuilder:
    """The maker of one run's method and plan."""

    build: Build
    request: RunSpec
    target: Target
    _bytes: float = 0  # the most that the models loaded so far will hold

    def dry(self) -> tuple[TrainSettings, Plan]:
        """Build the method on the meta device, which checks all but the weights."""
        settings, device = self.request.settings, self.target.device
        training = models.training_spec(settings)
        context = Context(
            torch.device("meta"),
            ProcessGroup(),
            lambda **x: models.meta_policy(settings.policy.replace(**x), training, device),
            lambda x: models.meta_policy(models.frozen_settings(settings, x), None, device),
        )
        with kept_generators(), closing_workers():
            method, request = self._built(context)
            return request.settings, Plan.make(method, request, self.target)

    def real(self, processes: ProcessGroup) -> tuple[TrainSettings, Context, Method, Plan]:
        """Build the method and give it its plan, or refuse a run that cannot fit.

        The settings that are returned have all that the method and the plan chose.
        """
        context = Context(self.target.device, processes, self._load_policy, self._load_frozen)
        method, request = self._built(context)
        settings, planned = request.settings, method
        if settings.planning.shard and isinstance(settings.policy.model, str):
            planned = models.on_meta(method, settings, context.device)  # its layers are in files
        plan = Plan.make(planned, request, self.target)
        plan.refuse_if_hopeless()
        return plan.apply(method), context, method, plan

    def _built(self, context: Context) -> tuple[Method, RunSpec]:
        method = self.build(self.request.settings, context)
        if not method.policy.path.tower:
            for name in ("train_tower", "processor_kwargs"):
                self.request.settings.refuse_if_set(name, "pictures")
        settings = self.request.settings.replace(steps=method.source.steps, **method.resolved)
        return method, replace(self.request, settings=settings)

    def _load_policy(self, **changes: object) -> Policy:
        settings = self.request.settings.replace(**changes)
        self._check_before_loading(settings.policy, models.training_spec(settings))
        return models.loaded_policy(settings, self.target.device)

    def _load_frozen(self, source: object) -> Policy:
        settings = models.frozen_settings(self.request.settings, source)
        self._check_before_loading(settings, None)
        return load_policy(settings)

    def _check_before_loading(self, settings: ModelSettings, training: TrainingSpec | None) -> None:
        """Make a dry run first where the run might not fit, since loading takes long.

        Only the built method knows what trains, but building it reads the data a second time.
        """
        if not isinstance(settings.model, str):
            return
        try:
            for weight in models.model_shape(settings, training).parameters():
                self._bytes += weight.nbytes * (_TRAINED_COPIES if weight.requires_grad else 1)
            if self._bytes <= self.target.bytes and not self.target.is_limit:
                return
            with messages(logging.ERROR):  # the real build gives the same warnings
                _, plan = self.dry()
        except Exception:  # loading will say what is wrong, if anything is
            log.debug("The dry run before loading failed.", exc_info=True)
            return
        plan.refuse_if_hopeless()
