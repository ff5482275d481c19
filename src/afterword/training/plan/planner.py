"""Make a run's plan, and then follow it, print it, or refuse the run."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from afterword.errors import UsageError
from afterword.model.blocks import blocks_of
from afterword.settings.training import TrainSettings
from afterword.training.method import Method
from afterword.training.plan.choose import choose, defaults
from afterword.training.plan.estimate import Estimate, MemoryChoice, other_policies
from afterword.training.plan.suggestions import cures
from afterword.training.plan.target import GB, Target
from afterword.training.run_spec import RunSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A run's estimate, and the choice that was made from it."""

    estimate: Estimate
    choice: MemoryChoice
    given: dict[str, Any]  # the part of the choice that is the user's

    @classmethod
    def make(cls, method: Method, request: RunSpec, target: Target) -> "Plan":
        """Choose what the user has left open. On the same memory, a resume chooses the same."""
        settings, estimate = request.settings, Estimate(method, request.settings, target)
        flat = settings.flat()
        values = {name: flat[name] for name in MemoryChoice._fields if flat[name] is not None}
        given = {name: value for name, value in values.items() if name in request.chosen}
        if request.stored:
            unrecorded = None if target.is_limit else target.gb  # in a run older than plans
            if request.stored.values.get("device_memory", unrecorded) == target.gb:
                return cls(estimate, defaults(estimate)._replace(**values), given)
        return cls(estimate, choose(estimate, given), given)

    @property
    def peak(self) -> float:
        return self.estimate.memory(self.choice).peak

    @property
    def fits(self) -> bool:
        return self.peak <= self.estimate.target.bytes

    @property
    def is_hopeless(self) -> bool:
        """Whether to refuse the run. The peak is a bound, so it counts only against a limit."""
        target = self.estimate.target
        return not self.fits if target.is_limit else self.estimate.least > target.ceiling

    def refuse_if_hopeless(self) -> None:
        if self.is_hopeless:
            raise UsageError(self.advice)

    @cached_property
    def advice(self) -> str:
        """By how much the run is too large, and what would make it fit."""
        estimate, target = self.estimate, self.estimate.target
        device = "GPU" if target.device.type == "cuda" else "machine"
        owner = "device_memory is" if target.is_limit else f"the {device} has"
        verdict = "does not fit" if self.is_hopeless else "may not fit"
        found = [*cures(estimate, self.given), "a smaller model, or more memory"]
        return (
            f"This run {verdict}: it needs up to {self.peak / GB:.1f} GB, of which "
            f"{estimate.least / GB:.1f} are weights, their gradient and the optimiser, and "
            f"{owner} {target.gb:.1f}. It would fit with {'; or with '.join(found)}."
        )

    def apply(self, method: Method) -> TrainSettings:
        """Give the choice to a method. Return the settings with it, where it is no default."""
        policy, changed = method.policy, self._changed()
        chosen = {name: self.given.get(name, changed.get(name)) for name in MemoryChoice._fields}
        chosen["activation_checkpointing"] = self.choice.activation_checkpointing
        for each in (policy, *other_policies(method)):
            each.max_batch_tokens = chosen["max_batch_tokens"]
        policy.kv_cache_bytes = chosen["kv_cache_gb"] and chosen["kv_cache_gb"] * GB
        if self.choice.activation_checkpointing:
            policy.recomputed = blocks_of(policy.network, "activation_checkpointing")
        return self.estimate.settings.replace(device_memory=self.estimate.target.gb, **chosen)

    def announce(self) -> None:
        if not self.fits:
            log.warning("%s", self.advice)
        if self.is_hopeless:
            return
        changed = self._changed().items()
        chosen = [k if x is True else f"{k} {x:g}" for k, x in changed if k not in self.given]
        log.info(
            "It is planned to take up to %.1f of %.1f GB%s.",
            self.peak / GB,
            self.estimate.target.gb,
            f", with {', '.join(chosen)}" if chosen else "",
        )

    def report(self) -> dict[str, Any]:
        """Describe the plan, as a dry run prints it."""
        estimate, settings = self.estimate, self.estimate.settings.flat()
        chosen = self.choice._asdict()
        if not estimate.samples:
            del chosen["kv_cache_gb"]
        resolved = {x: settings[x] for x in ("precision", "frozen_precision", "steps")}
        memory = estimate.memory(self.choice)._asdict()
        return {
            "peak_gb": round(self.peak / GB, 2),
            "fits": self.fits,
            "settings": chosen | resolved,
            "device": estimate.target.device.type,
            "device_gb": estimate.target.gb,
            "processes": estimate.target.processes,
            "memory_gb": {name: round(size / GB, 2) for name, size in memory.items()},
            "advice": None if self.fits else self.advice,
        }

    def _changed(self) -> dict[str, Any]:
        """Return the choices that a policy would not make for itself."""
        usual, estimate = defaults(self.estimate)._asdict(), self.estimate
        if estimate.target.is_limit and estimate.samples:  # the sampler sees the whole device
            del usual["kv_cache_gb"]
        return {name: x for name, x in self.choice._asdict().items() if x != usual.get(name)}
