"""The CPU back end. Whatever its kernels do not compute is left to the reference."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from afterword.model.backends.cpu import matmul
from afterword.model.backends.cpu.adapters import adapted
from afterword.model.backends.cpu.allocator import kept_heap
from afterword.model.backends.cpu.attention import CpuPackedAttention
from afterword.model.backends.cpu.fused_block import FusedBlock, is_fusable
from afterword.model.backends.cpu.kv_cache import CpuKVCache
from afterword.model.backends.cpu.layers import CpuLayerKernels
from afterword.model.backends.cpu.library import HAS_BFLOAT16, call, has_kernels
from afterword.model.backends.reference.backend import Backend
from afterword.model.backends.reference.kv_cache import KVCache
from afterword.model.layers.adapters import has_plain_adapter
from afterword.model.layers.attention import Attention
from afterword.model.layers.fused_layers import fused_patches, fused_rotation
from afterword.model.layers.linear import Cast, Multiplier
from afterword.model.packing import PackedBatch
from afterword.model.patches.rebinding import Rebindings
from afterword.model.patches.scope import Patch


class CpuBackend(Backend):
    batch_tokens = 1536
    decode_sequences = 128
    block_tokens = 128
    softmax_logits = 2**20  # so that its passes stay in the processor's cache
    merges_weights = False  # the kernels read them where they lie
    reward_dtype = torch.float32

    def has_bfloat16(self) -> bool:
        return HAS_BFLOAT16

    def training_allocator(self) -> AbstractContextManager[None]:
        return kept_heap()

    def attention_dtype(self, dtype: torch.dtype) -> torch.dtype:
        # Attention is no faster in bfloat16 here, so it may as well be precise.
        return torch.promote_types(dtype, torch.float32)

    def packed_attention(self, batch: PackedBatch) -> Attention:
        return CpuPackedAttention(batch, self.device, self.block_tokens)

    def kv_cache(self) -> KVCache:
        return CpuKVCache(self.device, self.decode_sequences)

    def matmul(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return matmul.matmul(inputs, weight, bias)

    def softmax_sums(self, logits: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
        if logits.dtype != torch.float32 or not has_kernels(logits.dtype):
            return super().softmax_sums(logits, block)
        rows, width = logits.shape
        top, moment = logits.new_empty(rows), logits.new_empty(rows)
        results = top, logits.new_empty(rows, -(-width // block)), moment
        call("softmax_sums", logits.contiguous(), *results, rows, width, block)
        return results

    def take(self, vectors: Tensor, places: Tensor) -> Tensor:
        return vectors.index_select(0, places)  # on a CPU it is indexing that has no fixed order

    def add_at(self, total: Tensor, places: Tensor, values: Tensor) -> Tensor:
        return total.index_add_(0, places, values)

    def sampling_weight(self, weight: Tensor) -> Multiplier:
        return matmul.SamplingWeight(weight)

    def patches(self, model: nn.Module, dtype: torch.dtype, sampling: bool) -> Iterator[Patch]:
        if dtype in (torch.float32, torch.bfloat16) and not sampling:
            cast = Cast(dtype)
            for layer in filter(has_plain_adapter, model.modules()):
                # Beside a bias, bfloat16 must be rounded as the sampler does it, which is by peft.
                if dtype == torch.float32 or layer.get_submodule("base_layer").bias is None:
                    yield Patch(layer, "forward", partial(adapted, layer, cast))
        if not has_kernels(dtype):
            return
        yield from fused_patches(model, CpuLayerKernels())
        if sampling:
            for block in filter(is_fusable, model.modules()):
                # It does not round queries and keys as the trainer does, which a bias makes matter.
                if dtype == torch.float32 or block.get_submodule("self_attn.k_proj").bias is None:
                    yield Patch(block, "forward", FusedBlock(block))

    def rebindings(self, dtype: torch.dtype) -> Rebindings:
        return fused_rotation(CpuLayerKernels()) if has_kernels(dtype) else {}

    def _add_matmul(self, total: Tensor, inputs: Tensor, weight: Tensor) -> None:
        if matmul.prefers_onednn(weight):
            total += self.matmul(inputs, weight)
        else:
            super()._add_matmul(total, inputs, weight)
