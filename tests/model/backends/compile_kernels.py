"""Compile every Triton kernel in bfloat16, as the probe launches it, with no GPU."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from afterword.model.backends.cuda import probe
from afterword.model.backends.cuda.triton_backend import TritonBackend

TYPES = {torch.bfloat16: "bf16", torch.float32: "fp32", torch.int32: "i32", torch.int64: "i64"}
SMALLEST_SHARED_MEMORY = 99 * 1024  # of a consumer card
compiled = set()


def type_of(argument):
    if torch.is_tensor(argument):
        return "*" + TYPES[argument.dtype]
    return "fp32" if isinstance(argument, float) else "i32"


def specialised(kernel, arguments):
    """The places of the pointers and integers that a launch would declare multiples of 16."""
    for place, x in enumerate(arguments):
        is_aligned = torch.is_tensor(x) or (isinstance(x, int) and x % 16 == 0)
        if is_aligned and not kernel.params[place].do_not_specialize:
            yield place


def compile_only(kernel, *arguments, grid, warmup, num_stages=3, **constants):
    types = dict(zip(kernel.arg_names, map(type_of, arguments), strict=False))
    aligned = {(i,): [["tt.divisibility", 16]] for i in specialised(kernel, arguments)}
    source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
    for capability in (80, 90):
        target = GPUTarget("cuda", capability, 32)
        binary = triton.compile(source, target, {"num_stages": num_stages})
        assert binary.asm["cubin"]
        assert capability == 90 or binary.metadata.shared <= SMALLEST_SHARED_MEMORY, kernel
    compiled.add(kernel.__name__)


triton.JITFunction.run = compile_only
qwen3 = probe.Shapes(16, 8, 128, 128)
with_every_option = probe.Shapes(8, 4, 256, 256, cap=50.0, window=4096, has_sinks=True)
gemma4 = probe.Shapes(8, 1, 512, 512)  # the widest heads in use
for shapes in (qwen3, with_every_option, gemma4):
    for kernel in probe.KERNELS:
        probe.largest_gap(kernel, TritonBackend(torch.device("cpu")), shapes, torch.bfloat16)
assert len(compiled) == 13, compiled
