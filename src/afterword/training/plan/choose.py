"""Choose the fastest pass size, activation checkpointing and KV cache that fit the memory."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from afterword.training.plan.estimate import Estimate, MemoryChoice
from afterword.training.plan.target import GB

_CACHE_SHARE = 0.25  # of the device's memory: the sampler's own default
_SMALLEST_SHARE = 0.25  # of the default pass. A smaller one loses more than checkpointing costs.


def defaults(estimate: Estimate) -> MemoryChoice:
    return MemoryChoice(estimate.default_tokens, False, _CACHE_SHARE * estimate.target.gb)


def choose(estimate: Estimate, fixed: Mapping[str, Any]) -> MemoryChoice:
    """Return the first choice that fits, or else the smallest. What is `fixed` stays."""
    for choice in _candidates(estimate):
        choice = choice._replace(**fixed)
        if "kv_cache_gb" not in fixed:
            choice = choice._replace(kv_cache_gb=_cache_gb(estimate, choice))
        if estimate.memory(choice).peak <= estimate.target.bytes:
            break
    return choice


def _candidates(estimate: Estimate) -> Iterator[MemoryChoice]:
    """Yield the defaults, then smaller passes, and then the same with checkpointing."""
    first = defaults(estimate)
    # A pass holds at least one sequence, however long.
    least = min(max(estimate.step.longest, 1), first.max_batch_tokens)
    sizes = [first.max_batch_tokens]
    while sizes[-1] > least:
        sizes.append(max(sizes[-1] // 2, least))
    can_checkpoint = bool(estimate.token.layers)
    for size in sizes:
        if size >= _SMALLEST_SHARE * estimate.backend.batch_tokens or not can_checkpoint:
            yield first._replace(max_batch_tokens=size)
    for size in sizes if can_checkpoint else ():
        yield first._replace(max_batch_tokens=size, activation_checkpointing=True)


def _cache_gb(estimate: Estimate, choice: MemoryChoice) -> float:
    """Keep the default where it fits; a GPU may take more, if a step's sequences need it."""
    (one, whole), wanted = estimate.cache_range, choice.kv_cache_gb
    if estimate.target.device.type != "cpu":
        wanted = max(wanted, math.ceil(1000 * whole / GB) / 1000)
    room = estimate.cache_room(choice)
    if not estimate.samples or min(wanted * GB, estimate.cache_peak) <= room:
        return wanted
    return max(math.floor(1000 * room / GB), math.ceil(1000 * one / GB), 1) / 1000
