"""The full reverse KL from a teacher, with a chunk of each model's logits at a time.

The loss is a plain sum, so its gradient is made in the same sweep, and no logit is computed twice.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from afterword.model.backends.transfers import upload
from afterword.model.border import AutogradContext
from afterword.model.forward.fast import FastPath
from afterword.model.forward.head import Head
from afterword.model.paths import Actions, Outputs
from afterword.model.policy import Policy
from afterword.objectives import reverse_kl
from afterword.objectives.distillation import LOWEST_LOGPROB

Logits = Callable[[Actions], Tensor]


def summed_kl(policy: Policy, outputs: Outputs, teacher: Logits, temperature: float) -> Tensor:
    """Add up KL(policy || teacher) over a pass's actions. Call it within `fixed_weights`."""
    if not isinstance(policy.path, FastPath):  # its logits all exist already
        with torch.no_grad():
            teacher_logits = teacher(slice(None)) / temperature
        return reverse_kl(outputs.logits(slice(None)) / temperature, teacher_logits).sum()
    assert outputs.hidden is not None
    head = policy.path.head
    # Actions that follow the same tokens have the same KL, so the first stands for them all.
    _, firsts, repeats = np.unique(outputs.nodes, return_index=True, return_counts=True)
    places, weights = upload([firsts, repeats], outputs.hidden.device)
    hidden = head.backend.take(outputs.hidden, places).to(head.dtype)
    options = head, lambda chunk: teacher(firsts[chunk]), temperature, torch.is_grad_enabled()
    return _SummedKL.apply(hidden, head.layer.weight, head.layer.bias, weights, *options)


class _SummedKL(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext,
        hidden: Tensor,
        master_weight: Tensor,
        master_bias: Tensor | None,
        weights: Tensor,
        head: Head,
        teacher: Callable[[slice], Tensor],
        temperature: float,
        with_gradient: bool,
    ) -> Tensor:
        inputs = zip((hidden, master_weight, master_bias), ctx.needs_input_grad, strict=False)
        ctx.grads = [
            torch.zeros_like(x) if x is not None and with_gradient and is_needed else None
            for x, is_needed in inputs
        ]
        kls = hidden.new_empty(len(hidden), dtype=head.precise)
        for chunk in head.chunks(len(hidden)):
            raw = head.backend.matmul(hidden[chunk], head.weight, head.bias)
            targets = teacher(chunk)
            for tile in head.tiles(raw):
                kls[chunk][tile] = _tile_kl(
                    raw[tile], targets[tile], weights[chunk][tile], head, temperature, with_gradient
                )
            del targets
            head.backward_chunk(raw, hidden, chunk, ctx.grads)
            del raw  # or it would still be held while the next is made
        return kls.sum()

    @staticmethod
    def backward(ctx: AutogradContext, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(x if x is None else x.mul_(upstream) for x in grads), *[None] * 5


def _tile_kl(
    raw: Tensor,
    targets: Tensor,
    weights: Tensor,
    head: Head,
    temperature: float,
    with_gradient: bool,
) -> Tensor:
    """Compute some tokens' weighted KL, and overwrite their raw logits with its gradient."""
    logits = head.shaped(raw, temperature)
    logprobs = logits.log_softmax(-1).clamp_(min=LOWEST_LOGPROB)
    targets = (targets if temperature == 1 else targets / temperature).log_softmax(-1)
    probabilities = logprobs.exp()
    terms = logprobs.sub_(targets.clamp_(min=LOWEST_LOGPROB)).mul_(probabilities)
    kls = terms.sum(-1)
    if with_gradient:
        grad = terms.addcmul_(probabilities, kls[:, None], value=-1)  # p (log p - log t - KL)
        if head.shape.cap is not None:
            grad *= 1 - (logits * (temperature / head.shape.cap)).square()
        factors = weights[:, None].to(grad.dtype) * (head.shape.scale / temperature)
        torch.mul(grad, factors, out=raw)
    return kls * weights
