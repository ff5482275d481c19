"""Summing in buckets, the stopwatch, and the switch for deterministic kernels."""

import os
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from afterword import RunError
from afterword._support.determinism import deterministic_kernels
from afterword._support.stopwatch import Stopwatch
from afterword.distributed import group as processes

SHAPES = st.lists(st.integers(1, 6), max_size=2)


def summed_with_a_twin(tensors):
    """Sum over two processes that hold the same. Returns the bytes of each exchange."""
    sizes = []

    def all_reduce(tensor):
        assert tensor.is_contiguous()
        sizes.append(tensor.mul_(2).nbytes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "_BUCKET_BYTES", 100)
        patch.setattr(processes.dist, "all_reduce", all_reduce)
        patch.setattr(processes.ProcessGroup, "wait", lambda _: None)
        processes.ProcessGroup(0, 2).sum(tensors)
    return sizes


@given(st.lists(st.tuples(SHAPES, st.sampled_from([torch.float32, torch.float64])), max_size=12))
def test_buckets_sum_each_tensor_once(kinds):
    tensors = [torch.rand(shape, dtype=dtype).t() for shape, dtype in kinds]
    expected = [2 * tensor for tensor in tensors]
    sizes = summed_with_a_twin(tensors)
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)
    assert all(size <= 100 or size in [x.nbytes for x in tensors] for size in sizes)


def test_small_tensors_share_an_exchange():
    assert summed_with_a_twin([torch.ones(5) for _ in range(12)]) == [100, 100, 40]


def test_queued_work_counts_towards_the_phase_that_queued_it(monkeypatch):
    clock = {"now": 0, "queued": 7}

    def synchronize():
        clock.update(now=clock["now"] + clock["queued"], queued=0)

    monkeypatch.setattr(time, "perf_counter", lambda: clock["now"])
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    stopwatch = Stopwatch(torch.device("cuda"))
    with stopwatch("update"):
        clock["queued"] += 3
    assert stopwatch.read() == {"time/update": 3}


def test_a_kernel_that_cannot_repeat_itself_is_named_and_torch_is_left_as_it_was():
    environment = dict(os.environ)
    with pytest.raises(RunError, match=r"needs put_.*--no-deterministic"), deterministic_kernels():
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
    assert not torch.are_deterministic_algorithms_enabled() and environment == dict(os.environ)
    assert torch.utils.deterministic.fill_uninitialized_memory
