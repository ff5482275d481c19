"""The device that a run is planned for, which in a dry run need not be here."""

import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from afterword.distributed.group import ProcessGroup
from afterword.errors import UsageError
from afterword.model.backends.choose import backend_for, choose_device

log = logging.getLogger(__name__)

GB = 1e9
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Target:
    """One process's device and memory, and how many processes share the run."""

    device: torch.device
    bytes: float
    ceiling: float  # what a process cannot pass, even by swapping
    is_limit: bool  # the user has set `bytes`
    processes: int

    @classmethod
    def find(
        cls, device: torch.device, given_gb: float | None, processes: ProcessGroup
    ) -> "Target":
        """Measure the device, unless its memory is given. All processes take the smallest."""
        count = max(processes.size, int(os.environ.get("WORLD_SIZE", 1)))  # a dry run joins none
        if given_gb:
            return cls(device, given_gb * GB, given_gb * GB, True, count)
        if not is_here(device):
            raise UsageError(
                f"There is no {device.type} device here to measure. Give its memory in GB, as "
                "--device-memory."
            )
        total = ceiling = float(backend_for(device).total_bytes())
        if device.type != "cuda":  # it is the host's memory
            total = min(total, _container_bytes())
            ceiling = total + psutil.swap_memory().total
            total /= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        totals, ceilings = zip(*processes.gather([(total, ceiling)]), strict=True)
        return cls(device, round(min(totals), -7), min(ceilings), False, count)

    @property
    def gb(self) -> float:
        return round(self.bytes / GB, 9)


def dry_run_device(name: str, given_gb: float | None) -> torch.device:
    """Choose the device to plan for. Memory that is given where there is no GPU is a GPU's."""
    if name != "auto":
        return torch.device(name)
    if (device := choose_device(name)).type == "cpu" and given_gb:
        log.info("Planning for a GPU of %g GB. For this machine, give --device cpu.", given_gb)
        return torch.device("cuda")
    return device


def is_here(device: torch.device) -> bool:
    return bool(torch.get_device_module(device).is_available())


def _container_bytes() -> float:
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            return int(Path(name).read_text(encoding="ascii"))
    return math.inf
