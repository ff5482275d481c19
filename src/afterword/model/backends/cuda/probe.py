"""Compare each Triton kernel with the reference, in the precision and at the sizes to be used."""

import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from afterword.errors import is_out_of_memory
from afterword.model.backends.cuda.layers import TritonLayerKernels, add_adapters, softmax_sums
from afterword.model.backends.reference.backend import Backend
from afterword.model.layers.attention import Attention, AttentionLayer
from afterword.model.layers.failures import first_line
from afterword.model.packing import PackedBatch
from afterword.model.sequences import CachedSequence, Chunk

log = logging.getLogger(__name__)

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}  # of the difference's relative norm

Pairs = Iterator[tuple[Tensor, Tensor]]  # a kernel's results and gradients, and the reference's


class Shapes(NamedTuple):
    """What the kernels are compiled for, in one attention layer."""

    heads: int
    key_heads: int
    width: int  # of a head's queries and keys
    value_width: int
    cap: float | None = None
    window: int | None = None
    has_sinks: bool = False


class _ShapeNotes:
    """An `Attention` that only notes what it is asked for."""

    def __init__(self) -> None:
        self.seen: list[Shapes] = []

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (rows, heads, tokens, width), value_width = query.shape, value.shape[-1]
        options = layer.cap, layer.window, layer.sinks is not None
        self.seen.append(Shapes(heads, key.shape[1], width, value_width, *options))
        return query.new_zeros(rows, tokens, heads, value_width)


def shapes_in(one_pass: Callable[[Attention], None]) -> list[Shapes]:
    """Watch a model's pass. Its config would not tell that Gemma 4 has heads of two widths."""
    notes = _ShapeNotes()
    one_pass(notes)
    return list(dict.fromkeys(notes.seen))


def failed_kernels(
    backend: Backend, layers: Collection[Shapes], dtype: torch.dtype
) -> dict[str, str]:
    """Return each kernel that cannot be used, with the reason."""
    failures = {}
    for kernel in KERNELS:
        # Triton can fail in any way on a GPU or a shape that it has not met.
        try:
            gaps = [largest_gap(kernel, backend, shapes, dtype) for shapes in layers]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            log.debug("The probe of %s failed.", kernel, exc_info=True)
            failures[kernel] = first_line(error)
            continue
        if wide := [gap for gap in gaps if not gap <= TOLERANCES[dtype]]:
            failures[kernel] = f"it was {wide[0]:.1g} away from the reference"
    return failures


def largest_gap(kernel: str, backend: Backend, shapes: Shapes, dtype: torch.dtype) -> float:
    """Measure a kernel's values and gradients against the reference's, which is float32."""
    with backend.full_precision():
        pairs = KERNELS[kernel](_Trial(backend, shapes, dtype, torch.Generator().manual_seed(0)))
        return float(torch.stack([(x.float() - y).norm() / y.norm() for x, y in pairs]).max())


@dataclass
class _Trial:
    """Runs the kernels, and the reference, on random numbers."""

    backend: Backend
    shapes: Shapes
    dtype: torch.dtype
    generator: torch.Generator

    def training_attention(self) -> Pairs:
        prompts = [(0,) * 40 + (token,) * 7 for token in (1, 1, 2)]
        batch = PackedBatch([(prompt, (3,) * 14) for prompt in prompts])
        layer, tokens = self._layer(), len(batch.ids)
        inputs = self._heads(1, tokens) + ([] if layer.sinks is None else [layer.sinks])
        grad = self._draw(1, tokens, self.shapes.heads, self.shapes.value_width)
        ours, theirs = (
            partial(_attend, each.packed_attention(batch), layer)
            for each in (self.backend, Backend(self.backend.device))
        )
        return _compared(_with_gradients(ours, inputs, grad), theirs, inputs, grad)

    def sampling_attention(self) -> Pairs:
        layer, passes = self._layer(), [self._heads(1, 73), self._heads(2, 1), self._heads(2, 1)]
        exact = [[part.float() for part in inputs] for inputs in passes]
        ours = _decoded(self.backend, layer, passes)
        return zip(ours, _decoded(Backend(self.backend.device), layer, exact), strict=True)

    def norm(self) -> Pairs:
        kernels, (x, grad) = TritonLayerKernels(self.dtype), self._vectors(2)
        weight = self._draw(x.shape[-1]).float()
        ours = [kernels.norm(x, weight, 1e-6), *kernels.norm_backward(x, weight, grad, 1e-6)]
        return _compared(
            ours, lambda x, w: nn.functional.rms_norm(x, w.shape, w, 1e-6), [x, weight], grad
        )

    def rotation(self) -> Pairs:
        kernels, (x, grad, *angles) = TritonLayerKernels(self.dtype), self._vectors(4)
        cos, sin = (part[:, :, 0].float().contiguous() for part in angles)
        ours = [kernels.rotate(x, cos, sin), kernels.rotate_backward(grad, cos, sin, x.dtype)]

        def rotated(x: Tensor) -> Tensor:
            low, high = x.chunk(2, -1)
            return x * cos[:, :, None] + torch.cat([-high, low], -1) * sin[:, :, None]

        return _compared(ours, rotated, [x], grad)

    def swiglu(self) -> Pairs:
        kernels, (gate, up, grad) = TritonLayerKernels(self.dtype), self._vectors(3)
        ours = [kernels.swiglu(gate, up), *kernels.swiglu_backward(gate, up, grad)]
        return _compared(ours, lambda gate, up: nn.functional.silu(gate) * up, [gate, up], grad)

    def adapters(self) -> Pairs:
        products, up = self._draw(1, 19, 144 + 32), self._draw(32, 144)
        scales = self._draw(144).float()
        exact = Backend(self.backend.device).add_adapters(products.float(), up.float(), scales)
        yield add_adapters(products, up, scales), exact

    def draw(self) -> Pairs:
        logits = self._draw(2, 4400).float()[:, :4397]
        logits[:, 200:600].fill_(-torch.inf)  # forbidden tokens
        exact = Backend(self.backend.device).softmax_sums(logits, 256)
        return zip(softmax_sums(logits, 256), exact, strict=True)

    def _layer(self) -> AttentionLayer:
        shapes = self.shapes
        sinks = self._draw(shapes.heads).float() if shapes.has_sinks else None
        return AttentionLayer(nn.Identity(), shapes.width**-0.5, shapes.cap, shapes.window, sinks)

    def _heads(self, rows: int, tokens: int) -> list[Tensor]:
        """Draw queries, keys and values."""
        heads, key_heads, width, value_width, *_ = self.shapes
        sizes = (heads, width), (key_heads, width), (key_heads, value_width)
        return [self._draw(rows, count, tokens, own) for count, own in sizes]

    def _vectors(self, count: int) -> list[Tensor]:
        heads, _, width, *_ = self.shapes
        return [self._draw(1, 5, heads, width + width % 2) for _ in range(count)]

    def _draw(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.backend.device, self.dtype)


KERNELS: dict[str, Callable[[_Trial], Pairs]] = {
    "training attention": _Trial.training_attention,
    "sampling attention": _Trial.sampling_attention,
    "norm": _Trial.norm,
    "rotation": _Trial.rotation,
    "SwiGLU": _Trial.swiglu,
    "adapters": _Trial.adapters,
    "the draw": _Trial.draw,
}


def _attend(attention: Attention, layer: AttentionLayer, *inputs: Tensor) -> Tensor:
    """Attend with queries, keys, values and, if there is a fourth input, those sinks."""
    return attention.attend(replace(layer, sinks=next(iter(inputs[3:]), None)), *inputs[:3])


def _decoded(backend: Backend, layer: AttentionLayer, passes: list[list[Tensor]]) -> list[Tensor]:
    """Prefill two sequences, of 70 tokens and of 3, and decode them. Returns each pass's result."""
    cache = backend.kv_cache()
    cache.reserve(sum(x.shape[0] * x.shape[2] for x, _, _ in passes))
    slots = iter(reversed(range(cache.slots)))
    sequences = [CachedSequence([0] * n, list(islice(slots, n))) for n in (70, 3)]
    attention = cache.prefill([Chunk(x, 0, len(x.ids), []) for x in sequences])
    results = [attention.attend(layer, *passes[0])]
    for inputs in passes[1:]:
        for sequence in sequences:
            sequence.slots.append(next(slots))
        attend = partial(cache.attend, layer, *inputs)
        results.append(cache.decode(lambda *_, run=attend: run(), sequences, False))
    return results


def _with_gradients(
    function: Callable[..., Tensor], inputs: list[Tensor], grad: Tensor
) -> list[Tensor]:
    """Return a function's result, and then each input's gradient."""
    with torch.enable_grad():
        leaves = [part.detach().requires_grad_() for part in inputs]
        result = function(*leaves)
        return [result.detach(), *torch.autograd.grad(result, leaves, grad.to(result.dtype))]


def _compared(
    ours: list[Tensor], reference: Callable[..., Tensor], inputs: list[Tensor], grad: Tensor
) -> Pairs:
    return zip(ours, _with_gradients(reference, [x.float() for x in inputs], grad), strict=True)
