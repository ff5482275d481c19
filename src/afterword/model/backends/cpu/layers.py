"""The C++ kernels for the RMS norm, the rotary embedding and SwiGLU."""

import torch
from torch import Tensor

from afterword.model.backends.cpu.library import BatchSize, KernelCall, call

_NORM_PARTS = 16  # partial sums of the weight's gradient, so that threads do not change it


class CpuLayerKernels:
    """The norm and the rotation give float32, in which a CPU attends."""

    def norm(self, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inputs = inputs.float().contiguous()
        outputs = torch.empty_like(inputs)
        norm_call(inputs, weight, epsilon, outputs)()
        return outputs

    def norm_backward(
        self, inputs: Tensor, weight: Tensor, grad: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        inputs, width = inputs.float().contiguous(), len(weight)
        grad_inputs, grad_weight = torch.empty_like(inputs), weight.new_zeros(_NORM_PARTS, width)
        sizes = _NORM_PARTS, inputs.numel() // width, width, epsilon
        call("norm_backward", inputs, weight, grad.contiguous(), grad_inputs, grad_weight, *sizes)
        return grad_inputs, grad_weight.sum(0)

    def rotate(self, inputs: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        outputs = inputs.new_empty(inputs.shape, dtype=torch.float32)
        rotate_call(inputs.contiguous(), cos, sin, outputs)()
        return outputs

    def rotate_backward(self, grad: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        outputs = grad.new_empty(grad.shape, dtype=dtype)
        tensors = grad.contiguous(), cos, sin, outputs
        call(_typed("rotate_backward", dtype), *tensors, *outputs.flatten(0, -3).shape)
        return outputs

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        outputs = gate.new_empty(gate.shape)
        swiglu_call(gate.contiguous(), up.contiguous(), outputs)()
        return outputs

    def swiglu_backward(self, gate: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        results = gate.new_empty(gate.shape), up.new_empty(up.shape)
        tensors = (part.contiguous() for part in (gate, up, grad))
        call(_typed("swiglu_backward", gate.dtype), *tensors, *results, gate.numel())
        return results


def norm_call(inputs: Tensor, weight: Tensor, epsilon: float, outputs: Tensor) -> KernelCall:
    width = len(weight)
    rows = BatchSize(inputs.numel() // width)
    return KernelCall("norm", inputs, weight, outputs, rows, width, float(epsilon))


def rotate_call(inputs: Tensor, cos: Tensor, sin: Tensor, outputs: Tensor) -> KernelCall:
    tokens, heads, width = inputs.flatten(0, -3).shape
    sizes = BatchSize(tokens), heads, width
    return KernelCall(_typed("rotate", inputs.dtype), inputs, cos, sin, outputs, *sizes)


def swiglu_call(gate: Tensor, up: Tensor, outputs: Tensor) -> KernelCall:
    return KernelCall(_typed("swiglu", gate.dtype), gate, up, outputs, BatchSize(gate.numel()))


def _typed(name: str, dtype: torch.dtype) -> str:
    return f"{name}_{str(dtype).removeprefix('torch.')}"
