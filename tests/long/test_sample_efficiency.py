"""`--lr auto` and KLPO's replay learn on held-out prompts where their controls learn less."""

from dataclasses import replace

import tiny

from afterword.doctor.history import read_history
from afterword.doctor.learning import verdict

TASK = {"reward": tiny.share_of_a, "eval_data": ["ba", "dc"], "eval_samples": 32}


def test_auto_learns_where_a_small_fixed_rate_does_not(train):
    fixed, auto = (train(**TASK, lr=lr, steps=12, prompts_per_step=6) for lr in (1e-5, "auto"))
    assert auto.evaluations[-1]["reward/mean"] > fixed.evaluations[-1]["reward/mean"] + 0.2
    # As a run of an earlier release, whose default this rate was.
    learning, message = verdict(replace(read_history(fixed.folder), has_default_lr=True))
    assert learning is False and "--lr auto" in message
    assert verdict(read_history(auto.folder))[0] is True


def test_replay_learns_more_from_the_same_samples(train):
    klpo = {"algorithm": "klpo", "group_size": 1, "baseline": "leave_one_out", "temperature": 0.8}
    task = TASK | klpo | {"steps": 6, "prompts_per_step": 24, "lr": 3e-3}
    once, replayed = (train(**task, updates_per_batch=n).evaluations[-1] for n in (1, 6))
    assert replayed["reward/mean"] > once["reward/mean"] + 0.1
