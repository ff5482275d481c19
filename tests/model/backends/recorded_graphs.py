"""Stands in for CUDA graphs on a CPU, by what a real one needs of a step.

A graph repeats its launches with the shapes, numbers and addresses that it recorded. So this runs
the step again, and fails unless every launch is as it was.
"""

import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"}


class Launches(TorchDispatchMode):
    """Lists torch's and Triton's launches. It warns of a wait for the device, as torch can."""

    def __init__(self):
        super().__init__()
        self.listed, self.tensors = [], []  # kept, so that no address is used twice
        self.kernels = 0  # views and allocations launch none
        self._own = {}  # the step's own allocations, which a graph would keep in its pool

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket.__name__ in _WAITS:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        self.note(function, arguments, options)
        name = function.overloadpacket.__name__
        self.kernels += not (function.is_view or "empty" in name or name == "_unsafe_view")
        result = function(*arguments, **options or {})
        read = set(map(_address, filter(torch.is_tensor, tree_leaves((arguments, options)))))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.tensors.append(tensor)
            if _address(tensor) not in read:
                self._own[_address(tensor)] = f"allocation {len(self._own)}"
        return result

    def note(self, *launch):
        self.listed.append([self._described(leaf) for leaf in tree_leaves(launch)])

    def _described(self, leaf):
        if not torch.is_tensor(leaf):
            return leaf
        self.tensors.append(leaf)
        place = self._own.get(_address(leaf), _address(leaf))
        return place, leaf.storage_offset(), leaf.shape, leaf.stride(), leaf.dtype


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


@contextmanager
def launches():
    run = InterpretedFunction.run

    def noted(kernel, *arguments, **options):
        found.note(kernel.fn.__name__, arguments, options)
        found.kernels += 1
        with _disable_current_modes():
            return run(kernel, *arguments, **options)

    with Launches() as found, mock.patch.object(InterpretedFunction, "run", noted):
        yield found


class Recorder:
    recordings = replays = 0

    def __init__(self):
        self._watching = ExitStack()

    def set_sync_debug_mode(self, mode):
        self._watching.close()
        if mode == "warn":
            self._watching.enter_context(launches())

    def record(self, step):
        self.recordings += 1
        with warnings.catch_warnings(), launches() as recorded:
            warnings.filterwarnings("error", "called a synchronizing")
            result = step()
        self.kernels = recorded.kernels  # of the newest graph

        def replay():
            self.replays += 1
            with launches() as again:
                fresh = step()
            for now, then in zip(again.listed, recorded.listed, strict=True):
                assert now == then, f"a launch has changed from {then} to {now}"
            return result.copy_(fresh)

        return replay
