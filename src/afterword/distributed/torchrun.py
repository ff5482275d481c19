"""Join the processes that torchrun started."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from afterword.distributed.group import ProcessGroup
from afterword.model.backends.choose import backend_for


@contextmanager
def joined(device: torch.device) -> Iterator[ProcessGroup]:
    """Join the processes that torchrun started, if it did."""
    is_ours = "WORLD_SIZE" in os.environ and not dist.is_initialized()
    if is_ours:
        collectives = backend_for(device).join_processes()
        store, rank, size = next(dist.rendezvous("env://"))
        dist.init_process_group(
            collectives,
            store=dist.PrefixStore(f"attempt {agreed_attempt(store, rank, size)}", store),
            rank=rank,
            world_size=size,
        )
    yield ProcessGroup.joined()
    if is_ours:
        dist.destroy_process_group()


def agreed_attempt(store: dist.Store, rank: int, size: int) -> int:
    """Agree on a number that these processes share, and that no earlier ones have used.

    torchrun keeps its store through a restart, with the addresses of the dead processes in it.
    Its own count of restarts will not do, as that differs from one machine to another.
    """
    if rank == 0:
        attempt = store.add("attempts", 1)
        store.wait([f"joined/{attempt}/{other}" for other in range(1, size)])
        store.set(f"agreed/{attempt}", "")
        return attempt
    is_new: dict[int, bool] = {}
    while True:
        attempt = store.add("attempts", 0)
        if attempt not in is_new:
            is_new[attempt] = store.add(f"joined/{attempt}/{rank}", 1) == 1
        if is_new[attempt] and store.check([f"agreed/{attempt}"]):
            return attempt
        time.sleep(0.05)
