"""Seeded batches on which different losses give different results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from afterword.errors import UsageError
from afterword.user_code.containment import contained
from afterword.user_code.functions import Signature, describe, name_of

Batch = dict[str, Tensor]
Result = tuple[Tensor, Tensor]  # the loss, and its gradient on the log-probs

_DRIFTS = (0.3, 1e-3, 1.5, 0.05)  # of log-ratios: around PPO's bounds, GSPO's, a dual clip's, none


def ragged_batches(count: int = 12, seed: int = 0) -> list[Batch]:
    """Make float64 keyword arguments for a loss, with unequal rows and holes in the mask."""
    generator = torch.Generator().manual_seed(seed)
    batches = []
    for index in range(count):
        rows = 3 + index % 5
        shape = (rows, rows + 2 + index % 3)  # never square, so a wrong broadcast fails aloud
        noise = torch.randn(5, *shape, generator=generator, dtype=torch.float64)
        lengths = torch.randint(1, shape[1] + 1, (rows, 1), generator=generator)
        holes = torch.rand(shape, generator=generator) < 0.15
        holes[:, 0] = False
        old = -6 - noise[0].abs()
        batches.append(
            {
                "logprobs": old + _DRIFTS[index % 4] * noise[1],
                "old_logprobs": old,
                "advantages": noise[2],
                "response_mask": (torch.arange(shape[1]) < lengths) & ~holes,
                "ref_logprobs": old + 0.5 * noise[3],
                "rollout_logprobs": old + (2.0 if index % 2 else 0.3) * noise[4],
            }
        )
    return batches


def result_of(function: Callable[..., Tensor], batch: Batch) -> Result:
    """Return a loss's value on a copy of the batch, and its gradient on the log-probs."""
    logprobs = batch["logprobs"].clone().requires_grad_()
    others = {name: tensor.clone() for name, tensor in batch.items()}
    loss = function(**others | {"logprobs": logprobs})
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise TypeError(f"it must return a scalar tensor; found {loss!r:.60}")
    if not loss.requires_grad:
        return loss.double().reshape(()), torch.zeros_like(logprobs)
    return loss.detach().double().reshape(()), torch.autograd.grad(loss, logprobs)[0]


def is_close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    return bool((ours - theirs).abs().max() <= tolerance * max(float(theirs.abs().max()), 1e-3))


class UserLoss:
    """A user's function, passed the keywords that it takes and advantages in a shape it handles."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function, self.signature = function, Signature(function)
        self.name = name_of(function)
        (batch,) = ragged_batches(1)
        if missing := self.signature.missing(list(batch)):
            raise UsageError(
                f"{self.name} needs the argument {missing[0]!r}. Give it a default; "
                f"a loss is passed only: {', '.join(batch)}."
            )
        # Given [B, T], a function written for [B] can broadcast without complaint.
        by_row = batch["advantages"][:, 0]
        by_token = by_row[:, None].expand_as(batch["logprobs"])
        row, token = (self._attempt(batch | {"advantages": a}) for a in (by_row, by_token))
        self.takes_tokens = row is None or (token is not None and is_close(token[1], row[1], 1e-6))

    def fitted(self, batch: Batch) -> Batch:
        """Return the batch with advantages in the shape that the function handles."""
        return batch if self.takes_tokens else batch | {"advantages": batch["advantages"][:, 0]}

    def __call__(self, batch: Batch) -> Result:
        try:
            return result_of(self._call, self.fitted(batch))
        except Exception as error:
            raise UsageError(f"The loss {self.name} failed: {describe(error)}") from error

    def _call(self, **batch: Any) -> Tensor:
        with contained():
            return self.function(**self.signature.select(batch))

    def _attempt(self, batch: Batch) -> Result | None:
        try:
            return result_of(self._call, batch)
        except Exception:
            return None
