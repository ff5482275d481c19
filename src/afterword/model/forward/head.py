"""The output head, applied in chunks, so that a batch's logits never exist all at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from afterword.model.backends.choose import backend_for
from afterword.model.border import AutogradContext
from afterword.model.forward.action_rows import ActionRows
from afterword.model.layers.linear import Multiplier, WorkingMatmul

_KEPT_CHUNKS = 2  # held for the backward pass; the rest are computed again there

Gradients = Sequence[Tensor | None]  # None where one is not needed


@dataclass(frozen=True)
class HeadShape:
    """What the model does after its last linear layer: cap * tanh(scale * raw / cap)."""

    scale: float = 1.0
    cap: float | None = None
    level: float = 0.0  # taken off every raw logit, before it is rounded


class Head:
    """A model's head, for as long as its weights do not change.

    Its logits are right up to a constant per position, which no softmax sees.
    """

    def __init__(
        self, layer: nn.Linear, shape: HeadShape, vocabulary: int, dtype: torch.dtype
    ) -> None:
        self.layer, self.shape, self.vocabulary, self.dtype = layer, shape, vocabulary, dtype
        self.backend = backend_for(layer.weight.device)
        self.precise = torch.promote_types(dtype, torch.float32)

    def logits(self, hidden: Tensor) -> Tensor:
        """Compute logits of [sequences, vocabulary] for sampling, without gradient."""
        return self.shaped(self._for_sampling(hidden.to(self.dtype), self.bias), 1.0)

    def score(
        self,
        hidden: Tensor,
        ids: Tensor,
        temperature: float,
        entropy: bool,
        rows: ActionRows | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Compute log-probs of `ids`, and entropies (zeros unless asked for), with gradient.

        `ids` is [N], or [N, k] for several at each action. `hidden` has one vector for each of the
        `rows`, and by default each action has its own.
        """
        rows = rows or ActionRows(np.arange(len(ids)), hidden.device)
        keep = _KEPT_CHUNKS if torch.is_grad_enabled() else 0
        masters = self.layer.weight, self.layer.bias
        options = self, rows, ids if ids.ndim == 2 else ids[:, None], temperature, entropy, keep
        picked, entropies = _Score.apply(hidden.to(self.dtype), *masters, *options)
        return picked.view(ids.shape), self.backend.take(entropies, rows.rows)

    def trainable_logits(self, hidden: Tensor) -> Tensor:
        """Compute a few tokens' logits with gradient, for a loss that needs more than `score`."""
        weight: Tensor = self.layer.weight
        bias: Tensor | None = self.layer.bias
        if len(weight) > self.vocabulary:
            weight = weight[: self.vocabulary]
            bias = None if bias is None else bias[: self.vocabulary]
        raw = WorkingMatmul.apply(
            hidden.to(self.dtype), weight, bias, self.weight, self.bias, self.backend, False, None
        )
        return self.shaped(raw, 1.0)

    def shaped(self, raw: Tensor, temperature: float) -> Tensor:
        """Apply the scale, the soft cap and the temperature."""
        logits, scale, cap = raw.to(self.precise), self.shape.scale, self.shape.cap
        if cap is not None:
            logits, scale = (logits * (scale / cap)).tanh_(), cap
        return logits if scale == temperature else logits * (scale / temperature)

    def backward_chunk(self, grad: Tensor, hidden: Tensor, chunk: slice, totals: Gradients) -> None:
        """Carry the gradient of a chunk's raw logits to the hidden states, weight and bias."""
        grad_hidden, grad_weight, grad_bias = totals
        if grad_hidden is not None:
            grad_hidden[chunk] = self.backend.matmul(grad, self.weight.t())
        if grad_weight is not None:
            self.backend.add_matmul(grad_weight[: self.vocabulary], grad.t(), hidden[chunk].t())
        if grad_bias is not None:
            grad_bias[: self.vocabulary] += grad.sum(0)

    def chunks(self, tokens: int) -> Iterator[slice]:
        """Split tokens into the parts whose logits one matmul makes."""
        return _slices(tokens, self.backend.matmul_logits // self.vocabulary)

    def tiles(self, matrix: Tensor) -> Iterator[slice]:
        """Split a matrix into the parts that are held in float32 at one time."""
        return _slices(len(matrix), self.backend.softmax_logits // matrix.shape[1])

    @cached_property
    def weight(self) -> Tensor:
        return self._working_weight()

    @cached_property
    def bias(self) -> Tensor | None:
        if self.layer.bias is not None:
            return self.layer.bias.detach()[: self.vocabulary].to(self.dtype)
        level, device = self.shape.level, self.layer.weight.device
        if not level:
            return None
        return torch.full((self.vocabulary,), -level, dtype=self.dtype, device=device)

    @cached_property
    def _for_sampling(self) -> Multiplier:
        return self.backend.sampling_weight(self._working_weight())

    def _working_weight(self) -> Tensor:
        weight = self.layer.weight.detach()[: self.vocabulary]
        if weight.itemsize <= self.dtype.itemsize or self.shape.cap is not None:
            return weight.to(self.dtype)
        # GPT-2's logits sit near -100, where bfloat16 moves in steps of 0.5. Centre them first.
        centre = weight[:: max(1, len(weight) // 1024)].mean(0)
        working = torch.empty_like(weight, dtype=self.dtype)
        for rows in self.tiles(weight):
            working[rows] = weight[rows] - centre
        return working


class _Score(torch.autograd.Function):
    """Actions' log-probs and rows' entropies from hidden states, a chunk of logits at a time."""

    @staticmethod
    def forward(
        ctx: AutogradContext,
        hidden: Tensor,
        master_weight: Tensor,
        master_bias: Tensor | None,
        head: Head,
        rows: ActionRows,
        ids: Tensor,
        temperature: float,
        entropy: bool,
        keep: int,
    ) -> tuple[Tensor, Tensor]:
        picked = hidden.new_empty(ids.shape, dtype=head.precise)
        entropies = picked.new_zeros(len(hidden))
        ctx.kept = []
        for chunk in head.chunks(len(hidden)):
            raw = head.backend.matmul(hidden[chunk], head.weight, head.bias)
            for tile in head.tiles(raw):
                logprobs = head.shaped(raw[tile], temperature).log_softmax(-1)
                actions, own = rows.within(chunk, tile)
                picked[actions] = logprobs[own, ids[actions]]
                if entropy:
                    entropies[chunk][tile] = -(logprobs.exp() * logprobs).sum(-1)
            if len(ctx.kept) < keep:
                ctx.kept.append(raw)
            del raw  # or it would still be held while the next is made
        ctx.save_for_backward(hidden, ids, entropies)
        ctx.set_materialize_grads(False)  # an entropy that is only logged costs nothing there
        ctx.head, ctx.rows, ctx.temperature, ctx.entropy = head, rows, temperature, entropy
        return picked, entropies

    @staticmethod
    def backward(
        ctx: AutogradContext, grad_picked: Tensor | None, grad_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        (hidden, ids, entropies), head = ctx.saved_tensors, ctx.head
        layer, matmul, add_at = head.layer, head.backend.matmul, head.backend.add_at
        if grad_picked is None:
            grad_picked = entropies.new_zeros(ids.shape)
        totals = add_at(torch.zeros_like(entropies), ctx.rows.rows, grad_picked.sum(1))
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(layer.weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(layer.bias) if ctx.needs_input_grad[2] else None
        for chunk in head.chunks(len(hidden)):
            raw = ctx.kept.pop(0) if ctx.kept else matmul(hidden[chunk], head.weight, head.bias)
            for tile in head.tiles(raw):  # each tile of `raw` is overwritten by its gradient
                logits = head.shaped(raw[tile], ctx.temperature)
                factor = -totals[chunk][tile, None]
                if ctx.entropy and grad_entropy is not None:  # dH/dz = -p (log p + H)
                    surprise = logits.log_softmax(-1).add_(entropies[chunk][tile, None])
                    factor = factor - grad_entropy[chunk][tile, None] * surprise
                grad = logits.softmax(-1).mul_(factor)
                actions, own = ctx.rows.within(chunk, tile)
                places = own * grad.shape[1] + ids[actions]
                add_at(grad.view(-1), places.flatten(), grad_picked[actions].flatten())
                if head.shape.cap is not None:
                    grad *= 1 - (logits * (ctx.temperature / head.shape.cap)).square()
                if head.shape.scale != ctx.temperature:
                    grad *= head.shape.scale / ctx.temperature
                raw[tile] = grad
            head.backward_chunk(raw, hidden, chunk, (grad_hidden, grad_weight, grad_bias))
            del raw
        return grad_hidden, grad_weight, grad_bias, *[None] * 6


def _slices(length: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, min(start + size, length)) for start in range(0, length, size))
