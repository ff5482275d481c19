"""Weights divided among the processes, by torch's FSDP2."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from afterword.distributed.group import ProcessGroup
from afterword.errors import UsageError
from afterword.model.backends.choose import backend_for
from afterword.model.blocks import blocks_of, towers_of
from afterword.model.border import Layer, Network
from afterword.model.precision.frozen import settle


class Shards:
    """A sharded model. A block is whole while it computes, and the head for a whole pass."""

    def __init__(
        self,
        model: Network,
        network: Network,
        device: torch.device,
        processes: ProcessGroup,
        gather: bool | None,
    ) -> None:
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
        self._size = sum(p.numel() * p.element_size() for p in model.parameters())
        self._one_token()  # FSDP sets itself up in its first pass, which all must make together
        self.release()

    @contextmanager
    def whole(self, sampling: bool) -> Iterator[bool]:
        """Make the head whole. For sampling gather all, if it fits; yields whether it did."""
        fits = sampling and self._fits()
        for module in (self.network, *self.blocks) if fits else (self.network,):
            module.set_reshard_after_forward(False, recurse=False)
            module.unshard()
        if sampling and not fits:
            with self._in_step():
                yield False
        else:
            yield fits
        self.release()

    def release(self) -> None:
        for block in self.blocks:
            block.set_reshard_after_forward(True, recurse=False)
        for module in (self.network, *self.blocks):
            module.reshard()

    def _fits(self) -> bool:
        if self._gather is not None:
            return self._gather
        # Room for the weights, their working copy and the cache.
        return not self.processes.any(backend_for(self.device).free_bytes() < 2 * self._size)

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
