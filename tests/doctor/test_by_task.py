"""The doctor judges each task of a run by its own metrics."""

from pathlib import Path

import pytest
import tiny

from afterword.doctor.findings import findings
from afterword.doctor.history import RunHistory, read_history
from afterword.doctor.learning import verdict
from afterword.rollouts.task_metrics import combined, of_task

RISING, FLAT = [step / 30 for step in range(30)], [0.5] * 30


def history(rewards, held_out=None):
    lines = [{"step": step, "mismatch/mean": 0.0} for step in range(1, 31)]
    for name, values in rewards.items():
        for line, value in zip(lines, values, strict=True):
            line |= of_task(name, {"reward/mean": value, "share": 0.5})
    evaluations = []
    for place, step in enumerate((0, 30) if held_out else ()):
        means = {name: ends[place] for name, ends in held_out.items()}
        tasks = {
            k: {"reward/mean": x, "reward/interval": [x - 0.03, x + 0.03]} for k, x in means.items()
        }
        evaluations.append({"step": step} | combined(tasks, dict.fromkeys(tasks, 1)))
    return RunHistory(Path(), {}, lines, evaluations)


@pytest.mark.parametrize(
    ("rewards", "held_out", "learning", "claim"),
    [
        ({"a": RISING, "b": RISING}, None, True, "It is learning 2 of its 2 tasks."),
        ({"a": RISING, "b": FLAT}, None, True, "It is learning 1 of its 2 tasks."),
        ({"a": FLAT, "b": FLAT}, None, False, "There is no sign"),
        ({"a": RISING}, {"a": (0, 0.9), "b": (0.6, 0.4)}, False, "It is going wrong on b."),
    ],
)
def test_a_gain_counts_only_if_no_task_is_the_worse(rewards, held_out, learning, claim):
    ours, message = verdict(history(rewards, held_out))
    assert ours is learning and message.startswith(claim)


def test_a_fault_names_its_task_unless_all_share_it():
    run = history({"loud": [100 * x for x in RISING], "quiet": RISING[::2] + [0.0] * 15})
    for line in run.lines:
        line["mismatch/mean"] = 1.0
    found = {x.kind: x.task for x in findings(run)}
    assert found == {"reward_collapse": "quiet", "sampler_mismatch": None}
    assert verdict(run)[0] is False


def test_a_real_run_is_warned_of_the_task_that_ties(train, capsys):
    tasks = [{"name": "fine", "reward": tiny.noise}, {"name": "stuck", "reward": "regex:x"}]
    run = train(tasks=tasks, reward=None, prompts_per_step=4)
    assert "In the task stuck: In 100% of groups" in " ".join(capsys.readouterr().err.split())
    assert [(x.kind, x.task) for x in findings(read_history(run.folder))] == [
        ("tied_groups", "stuck")
    ]
