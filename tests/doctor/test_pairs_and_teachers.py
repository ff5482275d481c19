"""The doctor's verdict on runs that learn from pairs or from a teacher."""

from pathlib import Path

import numpy as np
import pytest

from afterword.doctor.findings import findings
from afterword.doctor.history import RunHistory
from afterword.doctor.learning import verdict

RISING, FALLING = np.linspace(0.5, 0.9, 30), np.linspace(0.7, 0.2, 30)


def history(columns, held_out=(), **settings):
    rows = enumerate(zip(*columns.values(), strict=True), 1)
    lines = [{"step": step, **dict(zip(columns, row, strict=True))} for step, row in rows]
    return RunHistory(
        Path(), settings, lines, [{"step": 15 * i, **x} for i, x in enumerate(held_out)]
    )


def accuracy(mean, loss=0.6):
    return {"accuracy": mean, "accuracy/interval": [mean - 0.05, mean + 0.05], "loss": loss}


@pytest.mark.parametrize(
    ("passes", "held_out", "expected", "words"),
    [
        (3, [accuracy(0.5), accuracy(0.7)], True, "Held-out accuracy went from 0.5 to 0.7"),
        (3, [accuracy(0.5), accuracy(0.52)], False, "no sign that it is learning"),
        (3, [accuracy(0.5), accuracy(0.3)], False, "worse on held-out pairs"),
        (1, [], True, "pairs that it had not yet seen"),
        (10, [], None, "Only --eval-data can say"),
    ],
)
def test_only_unseen_pairs_show_learning(passes, held_out, expected, words):
    columns = {"accuracy": RISING, "loss": FALLING, "passes": np.arange(1, 31) * passes / 30}
    learning, message = verdict(history(columns, held_out, algorithm="reward_model"))
    assert learning is expected and words in message


@pytest.mark.parametrize(("last", "found"), [(0.55, []), (0.9, [("overfitting", 30)])])
def test_overfitting(last, found):
    held_out = [accuracy(0.5, 0.69), accuracy(0.7, 0.5), accuracy(0.7, last)]
    run = history({"loss": FALLING}, held_out, algorithm="dpo")
    assert [(x.kind, x.step) for x in findings(run)] == found


@pytest.mark.parametrize(("score", "found"), [(-1.0, []), (-3.0, ["unlikely_chosen"])])
def test_chosen_replies_that_grow_unlikely(score, found):
    columns = {"score/chosen": [0.0] * 10 + [score] * 10, "length/chosen": [20] * 20}
    assert [x.kind for x in findings(history(columns, algorithm="dpo", dpo_beta=0.1))] == found


@pytest.mark.parametrize(
    ("kls", "rewards", "expected"),
    [(FALLING, [], True), ([0.5, 0.6] * 15, [], False), (FALLING, [0.6, 0.5], False)],
)
def test_a_student_learns_if_it_nears_a_teacher_that_is_no_worse(kls, rewards, expected):
    held_out = [{"reward/mean": x, "reward/interval": [x - 0.01, x + 0.01]} for x in rewards]
    run = history({"teacher/kl": kls, "groups/tied": [1] * 30}, held_out, algorithm="distill")
    learning, message = verdict(run)
    assert learning is expected and "KL from the teacher went" in message and not findings(run)
