"""The finding that a reward is being gamed, on seeded runs whose true course is known."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny

from afterword.doctor.findings import findings
from afterword.doctor.gaming import reward_gamed
from afterword.doctor.history import RunHistory
from afterword.doctor.learning import verdict

RISING = np.linspace(0.3, 0.9, 11)


def simulated(rewards, checks, training=None, rows=100, runs=40):
    """An evaluation every five steps, each with new noise, which is the hard case."""
    generator = np.random.default_rng(0)
    chances = np.repeat(rewards if training is None else training, 5)[5:]
    for _ in range(runs):
        means = generator.binomial(64, chances) / 64
        lines = [{"step": step, "reward/mean": mean} for step, mean in enumerate(means, 1)]
        evaluations = [{"step": 5 * number, "samples": rows} for number in range(len(rewards))]
        for name, course in (("reward", rewards), ("check", checks)):
            for line, mean in zip(
                evaluations, generator.binomial(rows, course) / rows, strict=True
            ):
                spread = (mean * (1 - mean)) ** 0.5
                margin = 1.96 * spread / rows**0.5
                line |= {f"{name}/mean": mean, f"{name}/std": spread}
                line[f"{name}/interval"] = [mean - margin, mean + margin]
        yield RunHistory(Path(), {}, lines, evaluations)


def was_ever_found(run):
    """Look after each evaluation, as a run does."""
    stages = (
        replace(run, lines=run.lines[: 5 * n], evaluations=run.evaluations[: n + 1])
        for n in range(1, 11)
    )
    return any(map(reward_gamed, stages))


@pytest.mark.parametrize(
    "checks",
    [
        pytest.param(np.linspace(0.5, 0.2, 11), id="falls"),
        pytest.param([0.2, 0.3, 0.4, 0.5, 0.6, 0.6, 0.5, 0.4, 0.3, 0.25, 0.25], id="peaks"),
    ],
)
def test_gaming_is_found(checks):
    runs = [run for run in simulated(RISING, checks) if reward_gamed(run)]
    assert len(runs) >= 36
    learning, message = verdict(runs[0])
    assert learning is False and message.startswith("The reward is being gamed.")


@pytest.mark.parametrize(
    ("run", "most"),
    [
        pytest.param((RISING, RISING - 0.2), 0, id="the check follows"),
        pytest.param((RISING, [0.5] * 11), 2, id="the check is flat"),
        pytest.param((RISING, np.linspace(0.5, 0.47, 11), None, 10_000), 0, id="a tiny sure fall"),
        pytest.param((RISING[::-1], RISING[::-1]), 0, id="both fall"),
        pytest.param((RISING[::-1], RISING[::-1], RISING), 0, id="overfitting"),
    ],
)
def test_other_runs_are_not_accused(run, most):
    assert sum(map(was_ever_found, simulated(*run))) <= most


def test_the_finding_lasts_until_the_check_recovers():
    (run,) = simulated(RISING, [0.9, 0.9, 0.9, 0.1] + [0.1] * 7, runs=1)
    for line in run.evaluations[5:]:  # as Wilson's is, for a few prompts that all fail
        line |= {"check/mean": 0.0, "check/interval": [0.0, 0.8]}
    assert reward_gamed(run)[0].step in (15, 20)
    run.evaluations[-1] |= {"check/mean": 0.8, "check/interval": [0.7, 0.9]}
    assert not reward_gamed(run)


def test_one_gamed_task_is_found_among_honest_ones():
    (whole,), (own,) = simulated(RISING, RISING, runs=1), simulated(RISING, RISING[::-1], runs=1)
    for line, part in zip(whole.evaluations, own.evaluations, strict=True):
        line |= {f"tasks/sums/{name}": value for name, value in line.items()}
        line |= {f"tasks/code/{name}": value for name, value in part.items()}
    assert [x.task for x in findings(whole) if x.kind == "reward_gamed"] == ["code"]
    assert verdict(whole)[0] is False


def test_a_check_that_mostly_failed_says_nothing():
    (run,) = simulated(RISING, RISING[::-1], runs=1)
    assert reward_gamed(run)
    failed = [line | {"check/failed": 90} for line in run.evaluations[1:]]
    assert not reward_gamed(replace(run, evaluations=run.evaluations[:1] + failed))


def test_the_run_and_the_doctor_say_so(cli, caplog):
    def variety(completions):
        return [len(set(text)) / 6 for text in completions]

    held_out = {"eval_data": tiny.PROMPTS, "eval_samples": 4, "eval_reward": variety}
    tiny.train("run", reward=tiny.share_of_a, steps=16, lr=1e-2, **held_out)
    assert "The reward is being gamed" in caplog.text
    result = json.loads(cli("doctor", "run", "--json")[1])
    assert result["learning"] is False and result["findings"][0]["kind"] == "reward_gamed"
