"""Statistics that say whether an update is healthy. Each states the null behind its p-value."""

from afterword.diagnostics.entropy import Trend, mean_entropy, trend
from afterword.diagnostics.length import LengthBias, length_bias
from afterword.diagnostics.ratios import (
    Clipping,
    Mismatch,
    SampleSize,
    clipping,
    effective_sample_size,
    mismatch,
    sliding_sample_size,
)

__all__ = [
    "Clipping",
    "LengthBias",
    "Mismatch",
    "SampleSize",
    "Trend",
    "clipping",
    "effective_sample_size",
    "length_bias",
    "mean_entropy",
    "mismatch",
    "sliding_sample_size",
    "trend",
]
