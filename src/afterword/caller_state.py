"""Leave the calling program as it was found: its random generators, and a model that it lent."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from afterword import seeds
from afterword.errors import UsageError


def seed_globals(seed: int, device: torch.device, *coordinates: int) -> None:
    """For new weights and for users' code, which then draws the same numbers after a resume."""
    number = int(np.random.SeedSequence((seed, seeds.GLOBALS, *coordinates)).generate_state(1)[0])
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(number)


@contextmanager
def kept_generators(device: torch.device | None = None) -> Iterator[None]:
    """Put back Python's, NumPy's and torch's global generators, and that of `device`."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    module = torch.get_device_module(device) if device and device.type != "cpu" else None
    accelerator = module.get_rng_state() if module else None
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if module:
            module.set_rng_state(accelerator)


class LiveModel:
    """A caller's model as it was before a run, but for the values of its weights."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.attributes = model, set(vars(model))
        self.modules = [(m, dict(m._modules), m.training) for m in model.modules()]
        self.buffers = [(m, dict(m._buffers)) for m in model.modules()]
        self.parameters = [(p, p.requires_grad, p.device, p.dtype) for p in model.parameters()]
        self.has_trained = False  # its own weights, which must then stay float32

    def restore_requires_grad(self) -> None:
        for parameter, requires_grad, *_ in self.parameters:
            parameter.requires_grad_(requires_grad)

    def restore(self) -> None:
        """Take out any adapters, and put back the mode, the device and the precision."""
        for module, children, training in self.modules:
            module._modules.update(children)
            module.training = training
        for module, buffers in self.buffers:
            module._buffers.update(buffers)
        for parameter, _, device, dtype in self.parameters:
            if (parameter.device, parameter.dtype) != (device, dtype):
                parameter.grad, parameter.data = None, parameter.data.to(device, dtype)
        for name in vars(self.model).keys() - self.attributes:
            delattr(self.model, name)  # such as peft_config


@contextmanager
def apart_from_caller(model: object, device: torch.device) -> Iterator[LiveModel | None]:
    """Train whatever the caller's autograd mode, and leave its generators and its model usable."""
    live = LiveModel(model) if isinstance(model, nn.Module) else None
    if live and any(parameter.is_inference() for parameter in live.model.parameters()):
        raise UsageError("The model was made under torch.inference_mode. Load it outside that.")
    try:
        with (
            kept_generators(device),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            yield live
    except BaseException:
        if live and not live.has_trained:
            live.restore()
        raise
    finally:
        if live:
            live.restore_requires_grad()
