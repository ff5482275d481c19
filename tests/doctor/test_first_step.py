"""A first batch whose rewards tie is reported before its update, with the cure that fits."""

import json
from pathlib import Path

import pytest
import small_runs
import tiny

from afterword.doctor.findings import findings
from afterword.doctor.history import RunHistory


def test_ties_are_reported_before_the_first_update_and_by_the_doctor(cli, capsys):
    said = []
    listener = small_runs.on("on_batch", 1, lambda: said.append(capsys.readouterr().err))
    tiny.train("run", reward="regex:x", steps=1, callbacks=[listener])
    assert "In 100% of groups" in said[0] and "warm start" in said[0]
    assert "warm start" not in capsys.readouterr().err  # once is enough
    result = json.loads(cli("doctor", "run", "--json")[1])
    (finding,) = (x for x in result["findings"] if x["kind"] == "tied_groups")
    assert finding["message"] in said[0] and "little to learn from" in result["verdict"]


def first_step(line, **settings):
    settings = {"steps": 100, "prompts_per_step": 16, "group_size": 8} | settings
    lines = [{"step": 1, "groups/tied": 0.88, "reward/mean": 0.016, "reward/std": 0.12} | line]
    return " ".join(x.message for x in findings(RunHistory(Path(), settings, lines, [])))


@pytest.mark.parametrize(
    ("line", "cures"),
    [
        ({}, ["as wrong", "warm start"]),
        ({"length/truncated": 0.9}, ["as wrong", "warm start", "max_new_tokens"]),
        ({"reward/mean": 0.98, "length/truncated": 0.9}, ["harder prompts"]),
        ({"reward/mean": 5}, ["warm start"]),
        (
            {"reward/mean": 1, "rewards/tidy": 1, "rewards/math": 0},
            ["warm start", "math is seldom"],
        ),
        ({"groups/tied": 0.7}, []),
        ({"groups/resampled": 100}, []),
    ],
)
def test_the_cure_fits_the_cause(line, cures):
    known = ("as wrong", "warm start", "max_new_tokens", "harder prompts", "math is seldom")
    assert [x for x in known if x in first_step(line)] == cures


@pytest.mark.parametrize(
    "settings",
    [{"prompts_per_step": 1}, {"advantage": "gae"}, {"baseline": "running"}, {"teacher": "big"}],
)
def test_ties_that_do_no_harm_or_may_be_chance_are_not_reported(settings):
    assert not first_step({}, **settings)


def test_a_method_without_groups_is_told_when_its_whole_batch_ties():
    line = {"groups/tied": None, "reward/mean": 0, "reward/std": 0}
    assert "warm start" in first_step(line, group_size=1)
