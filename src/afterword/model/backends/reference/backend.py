"""What every back end offers, done in plain torch."""

import math
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afterword.model.backends.reference.attention import PackedAttention
from afterword.model.backends.reference.kv_cache import KVCache
from afterword.model.layers.attention import Attention
from afterword.model.layers.linear import Multiplier
from afterword.model.packing import PackedBatch
from afterword.model.patches.rebinding import Rebindings
from afterword.model.patches.scope import Patch


class Backend:
    """Runs attention, linear layers and the decoding step. The sizes suit an accelerator."""

    batch_tokens = 8192  # in a training pass, by default
    decode_sequences = 1024  # the most that are decoded together
    block_tokens = 1024  # in one call of torch's attention; fewer waste less on masked scores
    matmul_logits = 2**25  # in one matmul of the output head
    softmax_logits = 2**25  # in one softmax
    merges_weights = True  # whether sampling copies q, k and v, or gate and up, into one matmul
    lasting_share = 0.0  # the most of the memory in which sampling's copies stay during training
    reward_dtype: torch.dtype | str = "auto"  # of a reward model: by default, as it is stored

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def has_bfloat16(self) -> bool:
        return False

    def total_bytes(self) -> int:
        """Return the device's memory. Unlike what is free, that is the same when a run resumes."""
        return psutil.virtual_memory().total

    def free_bytes(self) -> float:
        """How much more memory tensors can take, where that is known."""
        return math.inf

    def join_processes(self) -> str:
        """Take this process's device, and name the torch.distributed back end to use."""
        return "gloo"

    def training_allocator(self) -> AbstractContextManager[None]:
        """Allocate memory, for a while, as suits repeated training steps."""
        return nullcontext()

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        """Switch off TF32 and its like. Many GPU images switch it on, and convolutions have it."""
        backends: Any = torch.backends
        switches = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
        with ExitStack() as stack:
            for switch in switches:
                stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
            yield

    def attention_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type of queries, keys and values, where matmuls are in `dtype`."""
        return dtype

    def packed_attention(self, batch: PackedBatch) -> Attention:
        return PackedAttention(batch, self.device, self.block_tokens)

    def kv_cache(self) -> KVCache:
        return KVCache(self.device, self.decode_sequences)

    def matmul(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute `F.linear`, outside autograd."""
        return F.linear(inputs, weight, bias)

    def add_matmul(self, total: Tensor, inputs: Tensor, weight: Tensor) -> None:
        """Add `inputs @ weight.T` to `total`, which may be of a wider type."""
        for part, rows in zip(total.split(4096), inputs.split(4096), strict=True):
            self._add_matmul(part, rows, weight)  # in parts, so that no temporary is large

    def softmax_sums(self, logits: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's top logit, its blocks' sums of e^z, and its sum of z e^z.

        z is a logit less the top one.
        """
        top = logits.amax(-1)
        shifted = (logits - top[:, None]).clamp_(min=-1e4)  # -inf x 0 would be NaN
        weights, padding = shifted.exp(), -logits.shape[1] % block
        blocks = (F.pad(weights, (0, padding)) if padding else weights).unflatten(1, (-1, block))
        return top, blocks.sum(-1), weights.mul_(shifted).sum(-1)

    def take(self, vectors: Tensor, places: Tensor) -> Tensor:
        """Return `vectors[places]`, with a backward pass that adds up repeats in a fixed order."""
        return vectors[places]

    def add_at(self, total: Tensor, places: Tensor, values: Tensor) -> Tensor:
        """Add numbers to a vector at these places, in place, with repeats in a fixed order."""
        return total.index_put_((places,), values, accumulate=True)

    def sampling_weight(self, weight: Tensor) -> Multiplier:
        """Prepare a weight for many matmuls of a few tokens each."""
        return lambda inputs, bias: self.matmul(inputs, weight, bias)

    def add_adapters(self, products: Tensor, up: Tensor, scales: Tensor) -> Tensor:
        """Finish LoRA, from [..., outputs + rank] and `up` of [rank, outputs].

        It rounds where the trainer does. Beside a bias as large as Qwen2.5's, any other arithmetic
        gives other bfloat16 values, and log-probs then differ by 0.1.
        """
        outputs, low = products.split_with_sizes([up.shape[1], len(up)], -1)
        return outputs + (low @ up * scales).to(outputs.dtype)

    def lasting(self, key: Hashable, copy: Tensor) -> Tensor:
        """Return sampling's copy of a weight, where it lay last time if that is of any use."""
        return copy

    def sampling_stretch(self, layout: Hashable | None) -> AbstractContextManager[None]:
        """Open a stretch of sampling from kept weights, whose copies all come from `lasting`.

        What an earlier one prepared may serve again, if it had the same `layout` and not None.
        """
        return nullcontext()

    def forget_sampling(self) -> None:
        """Give back whatever was kept for the next such stretch."""

    def patches(self, model: nn.Module, dtype: torch.dtype, sampling: bool) -> Iterator[Patch]:
        """Yield this back end's replacements for parts of the model, besides its linear layers."""
        yield from ()

    def rebindings(self, dtype: torch.dtype) -> Rebindings:
        """Return its replacements for functions that the model's layers call by name."""
        return {}

    def _add_matmul(self, total: Tensor, inputs: Tensor, weight: Tensor) -> None:
        if total.dtype == weight.dtype:
            total.addmm_(inputs, weight.t())
        else:
            total += self.matmul(inputs, weight)
