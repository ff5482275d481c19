"""The processes that share a run. One process is the same code, with nothing to exchange."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from afterword.errors import RunError

T = TypeVar("T")

_BUCKET_BYTES = 2**25  # small tensors travel together, since each exchange has a fixed cost


class OtherProcessFailed(RunError):
    """Another process's failure, raised in each healthy one at its next exchange."""


@dataclass(frozen=True)
class ProcessGroup:
    """The group of processes that share a run, and this one's rank in it."""

    rank: int = 0
    size: int = 1

    @classmethod
    def joined(cls) -> "ProcessGroup":
        """Return those that torch has joined, or else this one alone."""
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def shares(self, items: Sequence[T]) -> list[Sequence[T]]:
        """Split items into one contiguous part for each process, as evenly as they divide."""
        edges = [-(-len(items) * rank // self.size) for rank in range(self.size + 1)]
        return [items[start:end] for start, end in pairwise(edges)]

    def gather(self, items: Sequence[T]) -> list[T]:
        """Concatenate every process's items, in the order of their ranks."""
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
        """Return whether the flag is set in any process."""
        return any(self.gather([flag]))

    def sum(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor, in place, by its sum over the processes."""
        if self.size > 1:
            self.wait()  # only there can a process that has failed say so
            for bucket in _buckets(tensors):
                _sum_bucket(bucket)

    def wait(self) -> None:
        """Block until every process has arrived."""
        self.gather([])


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Group tensors of one device and type, up to a bucket's size. A larger one goes alone."""
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        if tensor.nbytes >= _BUCKET_BYTES:
            yield [tensor]
            continue
        kind = (tensor.device, tensor.dtype)
        bucket, size = filling.get(kind, ([], 0))
        if size + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        filling[kind] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())


@torch.no_grad()
def _sum_bucket(bucket: list[Tensor]) -> None:
    if len(bucket) == 1 and bucket[0].is_contiguous():
        dist.all_reduce(bucket[0])
        return
    flat = torch.cat([tensor.flatten() for tensor in bucket])
    dist.all_reduce(flat)
    parts = zip(flat.split([tensor.numel() for tensor in bucket]), bucket, strict=True)
    torch._foreach_copy_(bucket, [part.view_as(tensor) for part, tensor in parts])
