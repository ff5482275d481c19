"""Weights divided among the processes, by torch's FSDP2."""

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from afterword.distributed.group import ProcessGroup
from afterword.errors import UsageError
from afterword.model.backends.choose import backend_for
from afterword.model.blocks import blocks_of, towers_of
from afterword.model.border import Layer, Network
from afterword.model.patches.fsdp import without_hooks
from afterword.model.precision.frozen import settle
from afterword.model.precision.storage import swapped


class Shards:
    """A sharded model. A block is whole while it computes, and the head for a whole pass."""

    def __init__(
        self,
        model: Network,
        network: Network,
        device: torch.device,
        processes: ProcessGroup,
        gather: bool | None,
        rounded: Container[nn.Module],
    ) -> None:
        """`rounded` are the layers whose matrices give the same results from bfloat16."""
        self.model, self.network, self.processes, self.device = model, network, processes, device
        # Named, since the default mesh would move to CUDA wherever there is one.
        mesh = init_device_mesh(device.type, (processes.size,))
        if isinstance(network, FSDPModule):
            raise UsageError("The model is sharded already. Pass it whole.")
        self.blocks = blocks_of(network, "shard")
        # Each tower is a unit of its own, which text does not gather.
        towers: list[Layer] = [
            x for x in towers_of(network).values() if type(x).forward is not nn.Module.forward
        ]
        for module in (*self.blocks, *towers, network):
            settle(module, device)  # only now, so that one block at a time is whole
            fully_shard(module, mesh=mesh, reshard_after_forward=module is not network)
            # The loss has a global denominator already, so gradients are added, not averaged.
            module.set_gradient_divide_factor(1)
            module.set_force_sum_reduction_for_comms(True)
        model.to(device)
        self._gather = gather
        self._rounded = rounded
        self._in_other_units = {x for unit in (*self.blocks, *towers) for x in unit.modules()}
        self._copy_bytes = sum(
            weight.numel() * self._dtype(module, weight).itemsize
            for module in model.modules()
            for weight in module.parameters(recurse=False)
        )
        self._one_token()  # FSDP sets itself up in its first pass, which all must make together
        self.release()

    @contextmanager
    def whole(self, sampling: bool) -> Iterator[bool]:
        """Make the head whole. For sampling gather all, if it fits; yields whether it did."""
        if sampling and self._fits():
            with self._gathered():
                yield True
            return
        self.network.set_reshard_after_forward(False, recurse=False)
        self.network.unshard()
        with self._in_step() if sampling else nullcontext():
            yield False
        self.release()

    def release(self) -> None:
        for module in (self.network, *self.blocks):
            module.reshard()

    def _fits(self) -> bool:
        if self._gather is not None:
            return self._gather
        # Room for the copy, and as much again for the cache and the logits.
        return not self.processes.any(backend_for(self.device).free_bytes() < 2 * self._copy_bytes)

    @contextmanager
    def _gathered(self) -> Iterator[None]:
        """Gather one block at a time, and put a plain copy in the place of each of its weights.

        Matrices are copied in the matmuls' precision, so the float32 ones are never all whole.
        """
        units = self.network, *self.blocks
        with ExitStack() as stack:
            for unit in units:
                unit.unshard()
                copies = self._copies(unit)
                unit.reshard()
                for module, own in copies.items():
                    stack.enter_context(swapped(module, own))
                    own.clear()  # so that a weight which the sampler moves is freed
            stack.enter_context(without_hooks(units))
            yield

    def _copies(self, unit: nn.Module) -> dict[nn.Module, dict[str, Tensor]]:
        """Copy the weights that a unit has just gathered. Tied ones stay tied."""
        copies: dict[nn.Module, dict[str, Tensor]] = {}
        made: dict[Tensor, Tensor] = {}
        others = set() if unit is not self.network else self._in_other_units
        for module in (x for x in unit.modules() if x not in others):
            for name, weight in module.named_parameters(recurse=False):
                if weight not in made:
                    made[weight] = weight.detach().to(self._dtype(module, weight), copy=True)
                copies.setdefault(module, {})[name] = made[weight]
        return copies

    def _dtype(self, module: nn.Module, weight: Tensor) -> torch.dtype:
        return torch.bfloat16 if module in self._rounded and weight.ndim == 2 else weight.dtype

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """Make idle passes until all processes are done, since every pass gathers weights."""

        def announce(*_: object) -> None:
            self.processes.any(True)

        with self.network.register_forward_pre_hook(announce, prepend=True):
            yield
        while self.processes.any(False):
            self._one_token()

    @torch.no_grad()
    def _one_token(self) -> None:
        self.network(
            input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.device), use_cache=False
        )
