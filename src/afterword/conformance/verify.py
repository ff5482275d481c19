"""Tools for proving a loss right without trusting any other implementation."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from afterword.conformance.batches import Batch, UserLoss, ragged_batches


def assert_analytic_gradient(
    function: Callable[[Tensor], Tensor],
    gradient: Tensor,
    point: Tensor,
    *,
    tolerance: float = 1e-6,
) -> None:
    """Compare `gradient` with central differences of a scalar function at `point`, in float64."""
    point, step = point.detach().double(), 1e-6
    for index in range(point.numel()):
        shift = torch.zeros(point.numel(), dtype=point.dtype)
        shift[index] = step
        shift = shift.view(point.shape)
        numeric = float(function(point + shift) - function(point - shift)) / (2 * step)
        claimed = float(gradient.flatten()[index])
        if not math.isclose(claimed, numeric, rel_tol=tolerance, abs_tol=tolerance):
            raise AssertionError(
                f"Element {index} of the gradient is {claimed:.8g}; differences give {numeric:.8g}."
            )


def assert_differentiable(function: Callable[..., Tensor], *, batches: int = 4) -> None:
    """Check a loss's autograd against finite differences, on ragged float64 batches.

    A loss with a stop-gradient on the log-probs, such as CISPO, fails this by design.
    """
    loss = UserLoss(function)
    for batch in ragged_batches(batches):

        def value(logprobs: Tensor, batch: Batch = batch) -> Tensor:
            return loss(batch | {"logprobs": logprobs})[0]

        assert_analytic_gradient(value, loss(batch)[1], batch["logprobs"])


def assert_mean_close(samples: Tensor, expected: Tensor | float, *, sigmas: float = 4.5) -> None:
    """Check a Monte Carlo mean over dimension 0, within `sigmas` standard errors.

    By the central limit theorem, a right mean fails at 4.5 about once in 150,000 elements.
    """
    samples = samples.detach().double()
    gap = (samples.mean(0) - expected).abs()
    allowed = sigmas * samples.std(0) / math.sqrt(len(samples)) + 1e-12
    if not (gap <= allowed).all():
        raise AssertionError(f"The mean is {samples.mean(0)}; expected {expected} +- {allowed}.")


@dataclass(frozen=True)
class SoftmaxBandit:
    """A one-token task whose policy is softmax(logits). Every expectation has a closed form."""

    rewards: Tensor  # [arms]

    def expected_reward(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) @ self.rewards

    def reward_gradient(self, logits: Tensor) -> Tensor:
        """Return the expected reward's gradient on the logits, p (r - E r)."""
        return logits.softmax(-1) * (self.rewards - self.expected_reward(logits))

    def kl(self, logits: Tensor, ref_logits: Tensor) -> Tensor:
        """Return KL(policy || reference)."""
        return logits.softmax(-1) @ (logits.log_softmax(-1) - ref_logits.log_softmax(-1))

    def kl_gradient(self, logits: Tensor, ref_logits: Tensor) -> Tensor:
        """Return the KL's gradient on the logits, p (log p - log ref - KL)."""
        log_ratio = logits.log_softmax(-1) - ref_logits.log_softmax(-1)
        return logits.softmax(-1) * (log_ratio - self.kl(logits, ref_logits))

    def sample(
        self, logits: Tensor, count: int, generator: torch.Generator
    ) -> tuple[Tensor, Batch]:
        """Draw `count` arms.

        Return their rewards, and a loss's keywords but for the advantages, with gradient.
        """
        arms = torch.multinomial(logits.detach().softmax(-1), count, True, generator=generator)
        logprobs = logits.log_softmax(-1)[arms, None]
        return self.rewards[arms], {
            "logprobs": logprobs,
            "old_logprobs": logprobs.detach(),
            "response_mask": torch.ones_like(logprobs, dtype=torch.bool),
        }
