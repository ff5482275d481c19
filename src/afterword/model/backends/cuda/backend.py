"""What a CUDA device changes even where the Triton kernels cannot run."""

import os

import torch
from torch import Tensor

from afterword.model.backends.reference.backend import Backend


class CudaBackend(Backend):
    matmul_logits = 2**28  # each matmul also reads and writes the head's whole gradient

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

    def add_matmul(self, total: Tensor, inputs: Tensor, weight: Tensor) -> None:
        if total.dtype == weight.dtype:
            total.addmm_(inputs, weight.t())
        else:
            total += torch.mm(inputs, weight.t(), out_dtype=total.dtype)
