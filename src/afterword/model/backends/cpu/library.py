"""Load the kernels, and call them."""

import ctypes
import logging
from functools import cache

import torch
from torch import Tensor

from afterword.model.backends.cpu import build
from afterword.model.fused_layers import KERNEL_DTYPES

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


class Call:
    """A kernel with its arguments, to run any number of times on what the tensors then hold.

    The caller answers for shapes and types: C++ sees only addresses.
    """

    def __init__(self, name: str, *arguments: Tensor | int | float | None) -> None:
        self.name, self._kept_alive = name, arguments
        self._kernel = getattr(_library(), name)
        self._values = [_converted(argument) for argument in arguments]

    def __call__(self) -> None:
        self._kernel(*self._values)


def call(name: str, *arguments: Tensor | int | float | None) -> None:
    """Run a kernel once."""
    Call(name, *arguments)()


def _converted(argument: Tensor | int | float | None) -> object:
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    if argument is None:
        return None
    assert argument.is_cpu and argument.is_contiguous()
    return ctypes.c_void_p(argument.data_ptr())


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
