"""What a CUDA device changes even where the Triton kernels cannot run."""

import os

import torch
from torch import Tensor

from afterword.model.backends.reference.backend import Backend

_ALIGNMENT = 8  # bfloat16 numbers: cuBLAS's fast kernels need rows of a multiple of 16 bytes
_LONG_SIDE = 2**14  # a side this long that is not aligned is a vocabulary


class CudaBackend(Backend):
    matmul_logits = 2**28  # each matmul also reads and writes the head's whole gradient
    lasting_share = 1 / 8  # enough for the bfloat16 copy of any model that trains here in full

    def has_bfloat16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info()[1]

    def free_bytes(self) -> float:
        unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + unused

    def join_processes(self) -> str:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        return "cpu:gloo,cuda:nccl"

    def matmul(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiply a vocabulary's last few tokens apart, as with Qwen3's 151,669."""
        if weight.dtype == torch.bfloat16 and inputs.ndim == 2 and inputs.stride(1) == 1:
            if cut := _aligned_part(len(weight)):
                return _by_outputs(inputs, weight, bias, cut)
            if cut := _aligned_part(weight.shape[1]):
                most = inputs[:, :cut]
                most = most.contiguous() if most.stride(0) % _ALIGNMENT else most
                result = super().matmul(most, weight[:, :cut], bias)
                return result.addmm_(inputs[:, cut:], weight[:, cut:].t())
        return super().matmul(inputs, weight, bias)

    def _add_matmul(self, total: Tensor, inputs: Tensor, weight: Tensor) -> None:
        if total.dtype == weight.dtype:
            total.addmm_(inputs, weight.t())
        else:
            total += torch.mm(inputs, weight.t(), out_dtype=total.dtype)


def _aligned_part(side: int) -> int:
    """Return where to cut a matrix's side, or 0 to leave it whole."""
    return side - side % _ALIGNMENT if side >= _LONG_SIDE and side % _ALIGNMENT else 0


def _by_outputs(inputs: Tensor, weight: Tensor, bias: Tensor | None, cut: int) -> Tensor:
    """Compute `F.linear` in two parts, into rows that are padded to be aligned."""
    result = inputs.new_empty(len(inputs), cut + _ALIGNMENT)[:, : len(weight)]
    for part in (slice(cut), slice(cut, None)):
        if bias is None:
            torch.mm(inputs, weight[part].t(), out=result[:, part])
        else:
            torch.addmm(bias[part], inputs, weight[part].t(), out=result[:, part])
    return result
