"""How often the 95% interval of `eval --against` covers the true difference, in simulation.

Each comparison draws 50 new prompts, which differ in difficulty, and samples two models on them.
"""

import json
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from afterword.inference.statistics import paired_difference

PROMPTS, COMPARISONS = 50, 2000


class Case(NamedTuple):
    """A prompt's skill is normal about `level`, and higher by `gain` for the better model."""

    reward: str  # "binary", "probability" or "score"
    level: float
    gain: float
    samples: int
    shared: float = 0.0  # of the samples, those on which the two models have the same luck


CASES = {
    "right or wrong": Case("binary", 0, 0.5, 1),
    "right or wrong, 8 samples": Case("binary", 0, 0.5, 8),
    "right or wrong, equal models": Case("binary", 0, 0, 4),
    "right or wrong, shared luck": Case("binary", 0, 0.5, 1, shared=0.8),
    "right or wrong, rare": Case("binary", -3.5, 1, 1),
    "right or wrong, nearly one model": Case("binary", 0, 0.1, 1, shared=0.95),
    "probabilities": Case("probability", 0, 2, 4),
    "unbounded scores": Case("score", 0, 0.5, 1, shared=0.5),
}


def rewards(case, generator, prompts):
    """Two models' rewards, each as [prompts, samples]."""
    skill, shape = generator.normal(case.level, 1.5, (prompts, 1)), (prompts, case.samples)
    luck, other_luck = generator.logistic(size=(2, *shape))
    other_luck = np.where(generator.random(shape) < case.shared, luck, other_luck)
    scores = np.stack([skill + case.gain + luck, skill + other_luck])
    if case.reward == "binary":
        return (scores > 0).astype(float)
    return expit(2 * scores) if case.reward == "probability" else scores


def coverage(case, seed=0):
    generator = np.random.default_rng(seed)
    truth, covered = np.subtract(*rewards(case, generator, 1_000_000 // case.samples)).mean(), 0
    for _ in range(COMPARISONS):
        both = (dict(enumerate(x.tolist())) for x in rewards(case, generator, PROMPTS))
        low, high = paired_difference(*both)["difference/interval"]
        covered += low <= truth <= high
    return float(covered / COMPARISONS)


if __name__ == "__main__":
    for name, case in CASES.items():
        print(json.dumps({"case": name, **case._asdict(), "coverage": coverage(case)}))
