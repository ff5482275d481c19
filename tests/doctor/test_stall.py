"""A run that stalls because its model is sure of wrong replies."""

from pathlib import Path

import numpy as np
import pytest

from afterword.doctor.findings import findings
from afterword.doctor.history import RunHistory


def stalls(entropy=0.07, failed=0.45, slope=0.0, **settings):
    noise = np.random.default_rng(0).normal(0, 0.08, 120)
    lines = [
        {
            "step": step,
            "entropy": max(entropy, 0.43 - 0.01 * step),
            "reward/mean": min(0.25 + 0.005 * step, 0.45) + slope * step + noise[step - 1],
            "groups/failed": failed,
        }
        for step in range(1, 121)
    ]
    return [x for x in findings(RunHistory(Path(), settings, lines, [])) if x.kind == "stalled"]


def test_it_is_named_with_its_cause_and_a_cure():
    (finding,) = stalls()
    assert 15 < finding.step < 40 and "sure of wrong replies" in finding.message
    assert "--algorithm dapo_ul" in finding.message
    assert "dapo_ul" not in stalls(unlikelihood_coef=0.5)[0].message


@pytest.mark.parametrize("own", [{"entropy": 0.3}, {"failed": 0.1}, {"slope": 0.004}])
def test_a_run_that_explores_or_has_solved_its_task_or_still_gains_has_not_stalled(own):
    assert not stalls(**own)
