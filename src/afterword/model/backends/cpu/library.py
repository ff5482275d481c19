"""Load the kernels, and call them."""

import ctypes
import logging
import struct
from collections.abc import Sequence
from functools import cache, cached_property

import torch
from torch import Tensor

from afterword.model.backends.cpu import build
from afterword.model.layers.fused_layers import KERNEL_DTYPES

log = logging.getLogger(__name__)

_FLAGS = "-std=c++17 -O3 -fno-trapping-math -fno-math-errno -fopenmp"
# Not -march=build, since machines that share a home folder may differ.
_TARGETS = {"AVX512": "-march=skylake-avx512 -mprefer-vector-width=512", "AVX2": "-march=haswell"}
_TARGET = _TARGETS.get(torch.backends.cpu.get_cpu_capability(), "")
HAS_AVX2 = bool(_TARGET)
HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()
_SOURCES = ["attention", "decoding_attention", "decoding_matmul", "layers"]


def has_kernels(dtype: torch.dtype) -> bool:
    """Whether there are kernels for this type. The first call compiles them."""
    return dtype in KERNEL_DTYPES and _library() is not None


class BatchSize(int):
    """A kernel's argument that is in proportion to the number of tokens."""


class KernelCall:
    """A kernel with its arguments, to run any number of times on what the tensors then hold.

    The caller answers for shapes and types: C++ sees only addresses.
    """

    def __init__(self, name: str, *arguments: Tensor | int | float | None) -> None:
        self.name, self.parts, self._kept_alive = name, list[KernelCall](), arguments
        self._kernel = getattr(_library(), f"run_{name}")
        words = b"".join(map(_word, arguments))
        self._words = (ctypes.c_int64 * len(arguments)).from_buffer_copy(words)

    def __call__(self) -> None:
        self._kernel(self._words)

    def resize(self, old: int, new: int) -> None:
        """Run on `new` tokens from now on, not `old`. The tensors must have room for them."""
        for index in self._batch_sizes:
            self._words[index] = self._words[index] // old * new
        for part in self.parts:
            part.resize(old, new)

    @cached_property
    def _batch_sizes(self) -> list[int]:
        return [index for index, x in enumerate(self._kept_alive) if isinstance(x, BatchSize)]

    @classmethod
    def in_turn(cls, calls: Sequence["KernelCall"]) -> "KernelCall":
        """Join calls into one, so that no Python runs between them."""
        pointers = (ctypes.cast(x, ctypes.c_void_p) for c in calls for x in (c._kernel, c._words))
        joined = cls("in_turn", torch.tensor([pointer.value for pointer in pointers]), len(calls))
        joined.parts += calls
        return joined


def call(name: str, *arguments: Tensor | int | float | None) -> None:
    """Run a kernel once."""
    KernelCall(name, *arguments)()


def _word(argument: Tensor | int | float | None) -> bytes:
    """Write an argument as a `Word` of export.h."""
    if isinstance(argument, Tensor):
        assert argument.is_cpu and argument.is_contiguous()
        argument = argument.data_ptr()
    return struct.pack("d" if isinstance(argument, float) else "q", argument or 0)


@cache
def _library() -> ctypes.CDLL | None:
    instructions = "-DHAS_BFLOAT16" if HAS_BFLOAT16 and "avx512" in _TARGET else ""
    library = build.load("kernels", _SOURCES, f"{_FLAGS} {_TARGET} {instructions}".split())
    if library is None:
        log.info(
            "Steps on a CPU would be faster with a C++ compiler that has OpenMP (CXX is %r) and a "
            "folder to build in (%s).",
            build.compiler(),
            build.cache_folder(),
        )
    return library
