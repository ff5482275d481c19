"""The CUDA back end with its Triton kernels. Importing this module needs Triton."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from afterword.model.backends.cuda.attention import TritonPackedAttention
from afterword.model.backends.cuda.backend import CudaBackend
from afterword.model.backends.cuda.graphs import Graphs
from afterword.model.backends.cuda.kv_cache import TritonKVCache
from afterword.model.backends.cuda.layers import TritonLayerKernels, add_adapters, softmax_sums
from afterword.model.backends.cuda.replays import Replays
from afterword.model.backends.reference.kv_cache import KVCache
from afterword.model.layers.attention import Attention
from afterword.model.layers.fused_layers import fused_patches, fused_rotation
from afterword.model.packing import PackedBatch
from afterword.model.patches.rebinding import Rebindings
from afterword.model.patches.scope import Patch


class TritonBackend(CudaBackend):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.graphs = Graphs()
        self.replays = Replays(self.graphs)
        self.failed: set[str] = set()  # kernels, by the probe's names, whose work torch does

    def packed_attention(self, batch: PackedBatch) -> Attention:
        if "training attention" in self.failed:
            return super().packed_attention(batch)
        return TritonPackedAttention(batch, self.device)

    def kv_cache(self) -> KVCache:
        if "sampling attention" in self.failed:
            return super().kv_cache()
        return TritonKVCache(self.device, self.decode_sequences, self.replays)

    def add_adapters(self, products: Tensor, up: Tensor, scales: Tensor) -> Tensor:
        if "adapters" in self.failed:
            return super().add_adapters(products, up, scales)
        return add_adapters(products, up, scales)

    def softmax_sums(self, logits: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
        if "the draw" in self.failed or logits.dtype != torch.float32:
            return super().softmax_sums(logits, block)
        return softmax_sums(logits, block)

    def lasting(self, key: Hashable, copy: Tensor) -> Tensor:
        return self.replays.lasting(key, copy)

    def sampling_stretch(self, layout: Hashable | None) -> AbstractContextManager[None]:
        return self.replays.stretch(layout, self.lasting_share * self.total_bytes())

    def forget_sampling(self) -> None:
        self.replays.forget()

    def patches(self, model: nn.Module, dtype: torch.dtype, sampling: bool) -> Iterator[Patch]:
        return fused_patches(model, TritonLayerKernels(dtype), self.failed)

    def rebindings(self, dtype: torch.dtype) -> Rebindings:
        return {} if "rotation" in self.failed else fused_rotation(TritonLayerKernels(dtype))
