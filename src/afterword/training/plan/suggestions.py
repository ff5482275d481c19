"""Find the changes that would make a run fit, by planning it again with each of them."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from afterword.errors import UsageError
from afterword.training.models import on_meta
from afterword.training.plan.choose import choose
from afterword.training.plan.estimate import Estimate
from afterword.training.plan.target import GB

_RANK = 16
_DEVICES = (2, 4, 8, 16, 32, 64)

Trial = tuple[str, Estimate]  # the words for a change, and the run with it


def cures(estimate: Estimate, fixed: dict[str, Any]) -> list[str]:
    """Describe the mildest change of each kind that fits, with the peak that it leaves."""
    if fixed and (found := _first_to_fit([("", estimate)], fixed)):
        return found
    kinds = _fewer_weights, _shorter_completions, _more_devices
    return [cure for kind in kinds for cure in _first_to_fit(kind(estimate), fixed)]


def _first_to_fit(trials: Iterable[Trial], fixed: dict[str, Any]) -> list[str]:
    """Try each change with the sizes that the user has fixed, and then without them."""
    freed = f"{' and '.join(fixed)} left to the plan"
    with suppress(UsageError):  # the model does not allow that change
        for words, estimate in trials:
            for kept, changes in ((fixed, [words]), ({}, [words, freed])):
                peak = estimate.memory(choose(estimate, kept)).peak
                if peak <= estimate.target.bytes:
                    return [f"{', and '.join(filter(None, changes))} ({peak / GB:.1f} GB)"]
    return []


def _fewer_weights(estimate: Estimate) -> Iterator[Trial]:
    settings, method = estimate.settings, estimate.method
    lora: dict[str, Any] = {}
    if not settings.lora.lora_rank:
        if not any(weight.requires_grad for weight in method.policy.parameters()):
            return
        lora = {"lora_rank": _RANK, "lora_alpha": 2.0 * _RANK}
    precisions = ["fp32", "bf16", "nf4"]
    for precision in precisions[precisions.index(settings.policy.frozen_precision) + (not lora) :]:
        changed = settings.replace(**lora, frozen_precision=precision)
        flags = [f"--lora-rank {_RANK}"] if lora else []
        if precision != settings.policy.frozen_precision:
            flags.append(f"--frozen-precision {precision}")
        lighter = on_meta(method, changed, estimate.target.device)
        yield " ".join(flags), Estimate(lighter, changed, estimate.target)


def _shorter_completions(estimate: Estimate) -> Iterator[Trial]:
    method, given = estimate.method, estimate.settings.flat().get("max_new_tokens", 0)
    for divisor in (2, 4, 8) if estimate.samples and given >= 256 else ():
        source = copy.copy(method.source)
        source.workload, source.held_out_workload = (
            work and replace(work, new_tokens=work.new_tokens // divisor)
            for work in (source.workload, source.held_out_workload)
        )
        shorter = Estimate(replace(method, source=source), estimate.settings, estimate.target)
        yield f"--max-new-tokens {given // divisor}", shorter


def _more_devices(estimate: Estimate) -> Iterator[Trial]:
    target, sharded = estimate.target, estimate.settings.replace(shard=True)
    for count in _DEVICES if target.device.type == "cuda" else ():
        if count >= target.processes:
            spread = Estimate(estimate.method, sharded, replace(target, processes=count))
            yield f"--shard, under torchrun on {count} such GPUs", spread
