"""The doctor on a lag that is too long, and on a run that should have one."""

import time

import pytest
import tiny

from afterword.doctor.findings import findings
from afterword.doctor.history import RunHistory, read_history


def messages(history):
    return {finding.kind: finding.message for finding in findings(history)}


@pytest.mark.parametrize(("lr", "is_stale"), [(1e-4, False), (0.02, True)])
def test_staleness_is_found_and_is_not_taken_for_a_mismatch(tmp_path, lr, is_stale):
    run = tiny.train(tmp_path, max_lag=3, steps=5, lr=lr)
    assert list(messages(read_history(run.folder))) == ["stale_samples"] * is_stale


def test_the_time_that_a_reward_or_an_environment_sleeps_is_waiting(tmp_path):
    def reward(completions):
        time.sleep(0.05)
        return tiny.noise(completions)

    class Sleeper:
        def reset(self):
            pass

        def step(self, action):
            time.sleep(0.05)
            return "", 0.0, True

    line = tiny.train(
        tmp_path / "slow", reward=reward, env=Sleeper, steps=1, prompts_per_step=1
    ).metrics
    assert 0.24 < line["time/wait"] < line["time/sample"] + line["time/reward"]
    assert "time/wait" not in tiny.train(tmp_path / "busy", reward="regex:a", steps=1).metrics


@pytest.mark.parametrize(
    ("settings", "waits", "advice"),
    [
        ({"max_lag": 0}, [2.8] * 6, "--max-lag 3"),
        ({"max_lag": 0}, [99] * 6, "--max-lag 4"),
        ({"max_lag": 0}, [0.5] * 6, None),
        ({"max_lag": 0}, [0.01, 0.01, 0.01, 0.01, 99, 0.01], None),
        ({"max_lag": 1}, [3] * 6, None),
        ({}, [3] * 6, None),
    ],
)
def test_a_lag_is_advised_where_waiting_is_most_of_a_step(tmp_path, settings, waits, advice):
    lines = [{"step": n, "time/wait": x, "time/step": x + 1} for n, x in enumerate(waits, 1)]
    message = messages(RunHistory(tmp_path, settings, lines, [])).get("long_waits")
    assert advice in message if advice else message is None
