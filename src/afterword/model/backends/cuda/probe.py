"""Compare the Triton kernels with the reference, in the precision and at the sizes to be used."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

from afterword.model.attention import AttentionLayer
from afterword.model.backends.cuda.layers import TritonLayerKernels
from afterword.model.backends.reference.backend import Backend
from afterword.model.packing import PackedBatch
from afterword.model.sequences import CachedSequence, Chunk

_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}  # of the difference's relative norm

Comparison = tuple[str, Tensor, Tensor]  # what is compared; the kernel's; the reference's


class WrongKernel(Exception):
    """A kernel does not give the reference's values or gradients."""


def check_kernels(backend: Backend, config: Any, dtype: torch.dtype) -> None:
    for name, ours, theirs in comparisons(backend, config, dtype):
        gap = float((ours.float() - theirs).norm() / theirs.norm())
        if not gap <= _TOLERANCES[dtype]:
            raise WrongKernel(f"{name} was {gap:.1g} away from the reference")


def comparisons(backend: Backend, config: Any, dtype: torch.dtype) -> Iterator[Comparison]:
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(backend.device, dtype)

    layer = AttentionLayer(nn.Identity(), width**-0.5, None, None)
    sizes = [(count, width) for count in (heads, key_heads, key_heads)]
    yield from _packed_attention(backend, layer, sizes, draw)
    yield from _decoding(backend, layer, sizes, draw)
    yield from _layers(TritonLayerKernels(dtype), heads, width + width % 2, draw)


def _with_gradients(function: Any, inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    """Return a function's result, and then each input's gradient."""
    with torch.enable_grad():
        leaves = [part.detach().requires_grad_() for part in inputs]
        result = function(*leaves)
        return [result.detach(), *torch.autograd.grad(result, leaves, grad.to(result.dtype))]


def _compared(
    name: str, ours: list[Tensor], reference: Any, inputs: list[Tensor], grad: Tensor
) -> Iterator[Comparison]:
    theirs = _with_gradients(reference, [part.float() for part in inputs], grad)
    names = [name, *[f"the gradient of {name}"] * len(inputs)]
    return zip(names, ours, theirs, strict=True)


def _packed_attention(
    backend: Backend, layer: AttentionLayer, sizes: list[tuple[int, int]], draw: Any
) -> Iterator[Comparison]:
    prompts = [(0,) * 20 + (token,) * 7 for token in (1, 1, 2)]
    batch = PackedBatch([(prompt, (3,) * 14) for prompt in prompts])
    inputs = [draw(1, count, len(batch.ids), width) for count, width in sizes]
    grad = draw(1, len(batch.ids), *sizes[0])
    ours, theirs = (
        partial(each.packed_attention(batch).attend, layer)
        for each in (backend, Backend(backend.device))
    )
    return _compared("attention", _with_gradients(ours, inputs, grad), theirs, inputs, grad)


def _decoding(
    backend: Backend, layer: AttentionLayer, sizes: list[tuple[int, int]], draw: Any
) -> Iterator[Comparison]:
    lengths, steps = (70, 3), 2
    prefill = [draw(1, count, sum(lengths), width) for count, width in sizes]
    tokens = [[draw(2, count, 1, width) for count, width in sizes] for _ in range(steps)]
    results = []
    for each, cast in ((backend, Tensor.detach), (Backend(backend.device), Tensor.float)):
        (cache := each.kv_cache()).reserve(sum(lengths) + 2 * steps)
        slots = iter(reversed(range(cache.slots)))
        sequences = [CachedSequence([0] * n, list(islice(slots, n))) for n in lengths]
        attention = cache.prefill([Chunk(x, 0, len(x.ids), []) for x in sequences])
        read = attention.attend(layer, *map(cast, prefill))
        for inputs in tokens:
            for sequence in sequences:
                sequence.slots.append(next(slots))
            attend = partial(cache.attend, layer, *map(cast, inputs))
            decoded = cache.decode(lambda *_, run=attend: run(), sequences, False)
        results.append((read, decoded))
    return zip(("prefill's attention", "decoding's attention"), *results, strict=True)


def _layers(kernels: TritonLayerKernels, heads: int, width: int, draw: Any) -> Iterator[Comparison]:
    x, up, grad = (draw(1, 5, heads, width) for _ in range(3))
    weight, cos, sin = draw(width).float(), *(draw(1, 5, width).float() for _ in range(2))

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return nn.functional.rms_norm(x, [width], weight, 1e-6)

    def rotate(x: Tensor) -> Tensor:
        return x * cos[:, :, None] + llama.rotate_half(x) * sin[:, :, None]

    def swiglu(gate: Tensor, up: Tensor) -> Tensor:
        return nn.functional.silu(gate) * up

    ours = [kernels.norm(x, weight, 1e-6), *kernels.norm_backward(x, weight, grad, 1e-6)]
    yield from _compared("the norm", ours, norm, [x, weight], grad)
    ours = [kernels.rotate(x, cos, sin), kernels.rotate_backward(grad, cos, sin, x.dtype)]
    yield from _compared("the rotation", ours, rotate, [x], grad)
    ours = [kernels.swiglu(x, up), *kernels.swiglu_backward(x, up, grad)]
    yield from _compared("SwiGLU", ours, swiglu, [x, up], grad)
