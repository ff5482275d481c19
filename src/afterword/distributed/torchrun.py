"""Join the processes that torchrun started."""

import atexit
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist

from afterword.distributed.group import ProcessGroup


@contextmanager
def joined(prepare: Callable[[], str]) -> Iterator[ProcessGroup]:
    """Join the processes that torchrun started, if it did.

    `prepare` takes this process's device, and names the library for its collectives.
    """
    is_ours = "WORLD_SIZE" in os.environ and not dist.is_initialized()
    if is_ours:
        collectives = prepare()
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


def joined_until_exit(prepare: Callable[[], str]) -> ProcessGroup:
    """Join them for as long as this program runs."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(joined(prepare))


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
