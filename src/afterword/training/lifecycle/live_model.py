"""Restore a model that the caller passed in, where the run does not train it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from afterword._support.generators import kept_generators
from afterword.errors import UsageError


class LiveModel:
    """A record of a caller's model before a run: all but the values of its weights."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.attributes = model, set(vars(model))
        self.modules = [(m, {**m._modules}, {**m._buffers}, m.training) for m in model.modules()]
        self.parameters = [(p, p.requires_grad, p.device, p.dtype) for p in model.parameters()]
        self.has_trained = False  # its own weights, which must then stay float32

    def restore_requires_grad(self) -> None:
        for parameter, requires_grad, *_ in self.parameters:
            parameter.requires_grad_(requires_grad)

    def restore(self) -> None:
        """Take out any adapters, and put back the mode, the device and the precision."""
        for module, children, buffers, training in self.modules:
            module._modules.update(children)
            module._buffers.update(buffers)
            module.training = training
        for parameter, _, device, dtype in self.parameters:
            if (parameter.device, parameter.dtype) != (device, dtype):
                parameter.grad, parameter.data = None, parameter.data.to(device, dtype)
        for name in vars(self.model).keys() - self.attributes:
            delattr(self.model, name)  # such as peft_config


@contextmanager
def apart_from_caller(model: object, device: torch.device) -> Iterator[LiveModel | None]:
    """Isolate a run from the caller's autograd mode; leave its generators and model usable."""
    live = LiveModel(model) if isinstance(model, nn.Module) else None
    if live and any(parameter.is_inference() for parameter in live.model.parameters()):
        raise UsageError("The model was made under torch.inference_mode. Load it outside that.")
    try:
        with (
            kept_generators(device),
            torch.inference_mode(False),
            torch.enable_grad(),
            # Users' code inherits this. Nested in ours, its cache would outlive an update.
            torch.autocast(device.type, enabled=False, cache_enabled=False),
        ):
            yield live
    except BaseException:
        if live and not live.has_trained:
            live.restore()
        raise
    finally:
        if live:
            live.restore_requires_grad()
