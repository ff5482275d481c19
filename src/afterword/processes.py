"""The processes that share a run. One process is the same code, with nothing to exchange."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from afterword.errors import RunError

T = TypeVar("T")


class OtherProcessFailed(RunError):
    """Raised in every process that is still well, at its next exchange with the others."""


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def shares(self, items: Sequence[T]) -> list[Sequence[T]]:
        """Each process's part: neighbouring items, as evenly as they divide."""
        edges = [-(-len(items) * rank // self.size) for rank in range(self.size + 1)]
        return [items[start:end] for start, end in pairwise(edges)]

    def gather(self, items: Sequence[T]) -> list[T]:
        """Every process's items, in the order of their ranks."""
        if self.size == 1:
            return list(items)
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, list(items))
        for rank, part in enumerate(parts):
            if isinstance(part, str):
                raise OtherProcessFailed(f"Process {rank} has stopped: {part}.")
        return [item for part in parts for item in part]

    def announce_failure(self, cause: str) -> None:
        """Take this process's part in the others' next `gather`, and make that raise."""
        if self.size > 1:
            dist.all_gather_object([None] * self.size, cause)

    def any(self, flag: bool) -> bool:
        return any(self.gather([flag]))

    def sum(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor, in place, by its sum over the processes."""
        if self.size > 1:
            self.wait()  # only there can a process that has failed say so
            for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()

    def wait(self) -> None:
        self.gather([])


@contextmanager
def joined(device: torch.device) -> Iterator[Processes]:
    """Join the processes that torchrun started, if it did."""
    is_ours = "WORLD_SIZE" in os.environ and not dist.is_initialized()
    if is_ours:
        if device.type == "cuda":
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        store, rank, size = next(dist.rendezvous("env://"))
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=dist.PrefixStore(f"attempt {agreed_attempt(store, rank, size)}", store),
            rank=rank,
            world_size=size,
        )
    yield (
        Processes(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Processes()
    )
    if is_ours:
        dist.destroy_process_group()


def agreed_attempt(store: dist.Store, rank: int, size: int) -> int:
    """A number that these processes share, and that no earlier ones have used.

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
