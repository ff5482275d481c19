"""Build a run's method with its plan: for real, or as a dry run that loads no weights."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from afterword._support.generators import kept_generators
from afterword._support.terminal import messages
from afterword.distributed.group import ProcessGroup
from afterword.model.io.loading import load_policy, load_tokenizer
from afterword.model.policy import Policy
from afterword.rewards.workers import closing_workers
from afterword.settings.model import ModelSettings
from afterword.training.lifecycle import models
from afterword.training.lifecycle.resuming import RunSpec
from afterword.training.method import Context, Method
from afterword.training.plan.planner import Plan
from afterword.training.plan.target import Target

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

    def dry(self) -> Plan:
        """Build the method on the meta device, which checks all but the weights."""
        settings, device = self.request.settings, self.target.device
        context = Context(
            torch.device("meta"),
            ProcessGroup(),
            lambda: models.meta_policy(settings, device),
            lambda source: models.meta_policy(models.frozen_settings(settings, source), device),
        )
        with kept_generators(), closing_workers():
            return Plan.make(self.build(settings, context), self.request, self.target)

    def real(self, processes: ProcessGroup) -> tuple[Context, Method, Plan]:
        """Build the method and give it its plan, or refuse a run that cannot fit."""
        settings, device = self.request.settings, self.target.device
        context = Context(device, processes, self._load_policy, self._load_frozen)
        method = planned = self.build(settings, context)
        if settings.shard and isinstance(settings.model, str):  # its layers are still in files
            planned = models.on_meta(method, settings, device)
        plan = Plan.make(planned, self.request, self.target)
        plan.refuse_if_hopeless()
        plan.apply(method)
        return context, method, plan

    def _load_policy(self) -> Policy:
        self._check_before_loading(settings := self.request.settings)
        return models.loaded_policy(settings, self.target.device, bool(self.request.stored))

    def _load_frozen(self, source: Any) -> Policy:
        self._check_before_loading(own := models.frozen_settings(self.request.settings, source))
        return load_policy(own, load_tokenizer(own))

    def _check_before_loading(self, settings: ModelSettings) -> None:
        """Make a dry run first where the run might not fit, since loading takes long.

        Only the built method knows what trains, but building it reads the data a second time.
        """
        if not isinstance(settings.model, str):
            return
        try:
            for weight in models.model_shape(settings).parameters():
                self._bytes += weight.nbytes * (_TRAINED_COPIES if weight.requires_grad else 1)
            if self._bytes <= self.target.bytes and not self.target.is_limit:
                return
            request = replace(self.request, settings=self.request.settings.model_copy())
            with messages(logging.ERROR):  # the real build gives the same warnings
                plan = replace(self, request=request).dry()
        except Exception:  # loading will say what is wrong, if anything is
            log.debug("The dry run before loading failed.", exc_info=True)
            return
        plan.refuse_if_hopeless()
