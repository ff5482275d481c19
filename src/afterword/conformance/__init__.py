"""Check your own loss: against a preset, against finite differences, or on an exact bandit."""

from afterword.conformance.batches import ragged_batches
from afterword.conformance.identify import Verdict, assert_conforms, identify
from afterword.conformance.verify import (
    SoftmaxBandit,
    assert_analytic_gradient,
    assert_differentiable,
    assert_mean_close,
)

__all__ = [
    "SoftmaxBandit",
    "Verdict",
    "assert_analytic_gradient",
    "assert_conforms",
    "assert_differentiable",
    "assert_mean_close",
    "identify",
    "ragged_batches",
]
