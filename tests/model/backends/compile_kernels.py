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


def compile_only(kernel, *arguments, grid, warmup, num_stages=3, **constants):
    types = dict(zip(kernel.arg_names, map(type_of, arguments), strict=False))
    aligned = {(i,): [["tt.divisibility", 16]] for i, x in enumerate(types.values()) if "*" in x}
    source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
    for capability in (80, 90):
        target = GPUTarget("cuda", capability, 32)
        binary = triton.compile(source, target, {"num_stages": num_stages})
        assert binary.asm["cubin"]
        assert capability == 90 or binary.metadata.shared <= SMALLEST_SHARED_MEMORY, kernel
    compiled.add(kernel.__name__)


triton.JITFunction.run = compile_only
# Qwen3's heads, and the widest in use with all that a layer may add to its scores.
for shapes in (probe.Shapes(16, 8, 128), probe.Shapes(8, 4, 256, 50.0, [4096], has_sinks=True)):
    for kernel in probe.KERNELS:
        probe.largest_gap(kernel, TritonBackend(torch.device("cpu")), shapes, torch.bfloat16)
assert len(compiled) == 11, compiled
