"""Seed the global random generators, and put them back."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import numpy as np
import torch

from afterword._support import seeds


def seed_globals(seed: int, device: torch.device, *coordinates: int) -> None:
    """Seed Python's, NumPy's and torch's global generators from a seed and coordinates.

    They serve new weights and users' code, which then draws the same numbers after a resume.
    """
    number = int(np.random.SeedSequence((seed, seeds.GLOBALS, *coordinates)).generate_state(1)[0])
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)
    if module := _own_generator(device):
        module.manual_seed(number)


@contextmanager
def kept_generators(device: torch.device | None = None) -> Iterator[None]:
    """Put back Python's, NumPy's and torch's global generators, and that of `device`."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    module = _own_generator(device) if device else None
    accelerator = module.get_rng_state() if module else None
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if module:
            module.set_rng_state(accelerator)


def _own_generator(device: torch.device) -> ModuleType | None:
    """Return the device's torch module, if it has a generator of its own."""
    module = torch.get_device_module(device)
    return module if hasattr(module, "get_rng_state") else None
