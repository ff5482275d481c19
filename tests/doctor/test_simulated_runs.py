"""How often the doctor is wrong, either way, on seeded runs whose true course is known."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from afterword.doctor.history import RunHistory
from afterword.doctor.learning import verdict
from afterword.doctor.reward_checks import reward_collapse

RISING = np.linspace(0.3, 0.8, 60)


def simulated(chances, prompts, held_out=(), size=32, runs=40):
    """Groups of 8, on prompts that are mostly very easy or very hard."""
    generator, chances = np.random.default_rng(0), np.array(chances)[:, None]
    for _ in range(runs):
        ease = generator.beta(chances / 2, (1 - chances) / 2, (len(chances), prompts))
        lines = [
            {"step": step, "reward/mean": mean, "reward/std": (mean * (1 - mean)) ** 0.5}
            for step, mean in enumerate(generator.binomial(8, ease).mean(1) / 8, 1)
        ]
        evaluations = []
        for step, right in zip((0, len(lines)), generator.binomial(size, held_out), strict=False):
            interval = list(stats.binomtest(right, size).proportion_ci(method="wilson"))
            score = {"reward/mean": right / size, "reward/interval": interval}
            evaluations.append({"step": step} | score)
        yield RunHistory(Path(), {"prompts_per_step": prompts}, lines, evaluations)


@pytest.mark.parametrize(
    ("run", "at_most", "at_least"),
    [
        pytest.param(([0.3] * 100, 16), {True: 4}, {False: 34}, id="flat"),
        pytest.param(([0.3] * 100, 1), {True: 4}, {}, id="flat and noisy"),
        pytest.param((np.linspace(0.3, 0.55, 20), 4), {False: 3}, {}, id="slow and noisy"),
        pytest.param(([0.1, 0.2, 0.4] + [0.8] * 200, 8), {False: 4}, {True: 36}, id="at once"),
        pytest.param((RISING, 8, (0.3, 0.8)), {False: 0}, {True: 38}, id="with held-out"),
        pytest.param((RISING, 8, (0.3, 0.3)), {True: 4}, {}, id="few held-out, flat"),
        pytest.param((RISING, 8, (0.3, 0.3), 300), {True: 3}, {False: 34}, id="held-out flat"),
    ],
)
def test_verdicts(run, at_most, at_least):
    counts = Counter(verdict(history)[0] for history in simulated(*run))
    assert all(counts[claim] <= count for claim, count in at_most.items()), counts
    assert all(counts[claim] >= count for claim, count in at_least.items()), counts


@pytest.mark.parametrize(("knows_settings", "most"), [(True, 0), (False, 1)])
def test_a_lucky_streak_of_single_prompts_is_no_level_to_collapse_from(knows_settings, most):
    alarms = 0
    for run in simulated([0.08] * 240, 1, runs=30):
        run.settings = run.settings if knows_settings else {}
        stages = (replace(run, lines=run.lines[:end]) for end in range(12, 241, 12))
        alarms += any(map(reward_collapse, stages))
    assert alarms <= most


@pytest.mark.parametrize(("prompts", "steps_after"), [(1, 40), (4, 5), (16, 3)])
def test_a_true_collapse_is_found(prompts, steps_after):
    runs = simulated([0.1] * 20 + [0.8] * 60 + [0.02] * steps_after, prompts)
    assert sum(bool(reward_collapse(run)) for run in runs) >= 34
