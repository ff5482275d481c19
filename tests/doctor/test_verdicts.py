"""The doctor's verdict on logs of known shapes, and where it may write its report."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny

from afterword.doctor.findings import findings
from afterword.doctor.history import RunHistory, read_history
from afterword.doctor.learning import verdict

RISING = [step / 30 for step in range(30)]


def lines(rewards, others=None):
    columns = {"reward/mean": rewards} | (others or {})
    return [
        {"step": step, **dict(zip(columns, values, strict=True))}
        for step, values in enumerate(zip(*columns.values(), strict=True), 1)
    ]


def history(rewards, others=None, held_out=None, margin=0.03):
    evaluations = [
        {"step": step, "reward/mean": mean, "reward/interval": [mean - margin, mean + margin]}
        for step, mean in (held_out or {}).items()
    ]
    return RunHistory(Path(), {}, lines(rewards, others), evaluations)


def kinds(history):
    return {finding.kind: finding.step for finding in findings(history)}


@pytest.fixture
def run(cli):
    """A folder that holds only the log of a reward that rose and collapsed."""
    Path("run").mkdir()
    logged = lines([0.1] * 10 + [0.9] * 17 + [0] * 3)
    Path("run/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in logged))


def test_a_collapse_is_not_learning(cli, run):
    result = json.loads(cli("doctor", "run", "--json")[1])
    assert result["learning"] is False and "collapsed at step 28" in result["verdict"]
    assert [(x["kind"], x["step"]) for x in result["findings"]] == [("reward_collapse", 28)]


@pytest.mark.parametrize(
    ("rewards", "step"),
    [
        ([0.1] * 3 + [0.9] * 4 + [0] * 3, 8),
        ([0.1] * 100 + [0.9] * 300 + [0.3] * 4, 401),
        ([0.1] * 10 + [0.5] * 3 + [0.9] * 8 + [0] * 7, 22),
        ([0.8] * 20 + [0.1] * 5, 21),
        ([-5] * 10 + [-1] * 17 + [-6] * 3, 28),
        ([0.1] * 10 + [0.9] * 5 + [0.1] * 40, 16),
        ([*RISING, 0.7, 0.4, 0.2, 0.1, 0.1, 0.1], 32),
    ],
)
@pytest.mark.parametrize("noise", [0, 0.02])
def test_other_collapses(rewards, step, noise):
    noisy = history(list(rewards + np.random.default_rng(0).normal(0, noise, len(rewards))))
    assert kinds(noisy) == {"reward_collapse": step} and verdict(noisy)[0] is False


@pytest.mark.parametrize("end", [[0], [0, 0.9, 0], [0.8] * 4, [0] * 3 + [0.9] * 3])
def test_a_bad_batch_a_dip_or_a_recovery_is_no_collapse(end):
    recovered = history([0.1] * 15 + [0.9] * 30 + end)
    assert not kinds(recovered) and verdict(recovered)[0] is True


@pytest.mark.parametrize("chance", [0.03, 0.5, np.linspace(0.1, 0.9, 60)])
def test_noise_is_seldom_a_collapse(chance):
    runs = np.random.default_rng(0).binomial(8, chance, (20, 60)) / 8
    alarms = [any(kinds(history(list(run[:end]))) for end in range(6, 61, 2)) for run in runs]
    assert sum(alarms) <= 1


def test_a_collapse_does_not_excuse_tied_groups():
    tied = {"groups/tied": [0.1] * 25 + [1.0] * 5}
    assert "tied_groups" in kinds(history([0.1] * 10 + [0.9] * 15 + [0] * 5, tied))


def test_held_out_reward_has_its_say():
    collapsed = history(RISING, held_out={0: 0.1, 10: 0.9, 20: 0.9, 30: 0.3})
    assert kinds(collapsed)["reward_collapse"] == 30 and verdict(collapsed)[0] is False
    assert verdict(history(RISING, held_out={0: 0.8, 30: 0.7}))[0] is False
    harder_prompts = history([0.9] * 20 + [0.2] * 10, held_out={0: 0.1, 30: 0.8})
    assert not kinds(harder_prompts) and verdict(harder_prompts)[0] is True


def test_a_gain_that_noise_may_hide_is_too_early_to_tell():
    noise = np.resize([0.19, -0.19], 8)
    in_training = history([*(0.38 + noise), *(0.45 + noise), *(0.51 + noise)])
    held_out = history([0.4] * 24, held_out={0: 0.38, 24: 0.51}, margin=0.15)
    for learning, message in map(verdict, (in_training, held_out)):
        assert "from 0.38 to 0.51" in message
        assert learning is None and "too early to tell" in message


@pytest.mark.parametrize(
    ("first", "last", "margin", "expected"),
    [
        (0.3, 0.3, 0.03, False),
        (0.3, 0.32, 0.3, None),
        (0.99, 0.99, 0.01, None),
        (0.2, 0.8, 0.5, True),
    ],
)
def test_held_out_reward_must_follow_the_training_reward(first, last, margin, expected):
    learning, message = verdict(history(RISING, held_out={0: first, 30: last}, margin=margin))
    assert learning is expected and ("It is learning" in message) == bool(expected)


def test_an_evaluation_on_which_the_judge_mostly_failed_is_no_evidence():
    run = history([0.3] * 30, held_out={0: 0.3, 15: 0.3, 30: 0.9})
    run.evaluations[-1] |= {"samples": 100, "reward/failed": 90}
    assert verdict(run)[0] is False


def test_a_weak_proof_of_a_strong_correlation_is_no_sign_against_q():
    evaluations = [
        {"step": s, "q/correlation": x, "q/samples": 20} for s, x in ((0, 0), (100, 0.5))
    ]
    assert verdict(RunHistory(Path(), {"algorithm": "ilql"}, [], evaluations))[0] is None


@pytest.mark.parametrize(
    ("lr", "is_default", "gradient", "advice"),
    [
        ("auto", True, 1.0, ["--step-kl"]),
        ("auto", False, 1.0, ["--step-kl"]),
        (1e-5, True, 1.0, ["--lr auto"]),
        (1e-5, False, 1.0, []),
        ("auto", True, 0.0, []),
    ],
)
def test_advice_fits_the_rate_that_the_run_had(lr, is_default, gradient, advice):
    flat = lines([0.5] * 18, {"grad_norm": [gradient] * 18})
    run = RunHistory(Path(), {"algorithm": "dapo", "lr": lr}, flat, [], has_default_lr=is_default)
    assert [x for x in ("--step-kl", "--lr auto") if x in verdict(run)[1]] == advice


def test_a_reward_that_stopped_scoring_is_not_learning():
    dead = history(RISING + [None] * 4, {"reward/unscored": [0] * 30 + [8] * 4})
    assert kinds(dead) == {"unscored": 31} and verdict(dead)[0] is False


def test_stages_are_not_compared():
    assert verdict(history([0.2] * 15 + [0.8] * 15, {"stage": [1] * 15 + [2] * 15}))[0] is False


def test_what_was_warned_of_is_in_the_last_verdict():
    passed = history(
        RISING,
        {
            "entropy": [2.0] * 5 + [0.05] * 15 + [0.5] * 10,
            "clip/fraction": [0.3] * 3 + [0.0] * 27,
            "kl": [0.0] * 20 + [9.0] * 10,
        },
    )
    warned = set()
    for end in range(1, 31):
        warned |= kinds(RunHistory(Path(), {}, passed.lines[:end], [])).keys()
    assert warned == {"entropy_collapse", "heavy_clipping", "runaway_kl"}
    assert all(kind.replace("_", " ") in verdict(passed)[1] for kind in warned)
    assert kinds(passed) == {"entropy_collapse": 6, "runaway_kl": 21}


def test_a_reward_that_abstains():
    shares = {"reward/tidy/abstained": [0.0] * 20 + [0.5] * 10, "reward/math/abstained": [0.0] * 30}
    (finding,) = findings(history(RISING, shares))
    assert (finding.kind, finding.step) == ("abstentions", 21)
    assert "tidy returns None" in finding.message


def test_abstentions_in_a_real_run(train):
    def picky(completions):
        return [None if index % 2 else 1.0 for index in range(len(completions))]

    run = train(reward=[tiny.noise, picky], steps=3)
    logged = read_history(run.folder)
    assert kinds(logged)["abstentions"] == kinds(of_an_earlier_release(logged))["abstentions"] == 1


def test_abstaining_on_whole_groups_is_no_fault(train):
    def specialist(prompts, completions):
        return [None if prompt == prompts[0] else 1.0 for prompt in prompts]

    logged = read_history(train(reward=[tiny.noise, specialist], steps=3).folder)
    assert logged.series("reward/specialist/abstained").values.min() > 0.3
    assert not kinds(logged) and not kinds(of_an_earlier_release(logged))


def of_an_earlier_release(logged):
    kept = [{k: x for k, x in line.items() if "unevenly" not in k} for line in logged.lines]
    return replace(logged, lines=kept)


def test_a_reward_that_often_fails():
    logged = history(RISING)
    for line in logged.lines[20:]:
        line["reward/judge/failed"] = 0.5
    (finding,) = findings(logged)
    assert (finding.kind, finding.step) == ("reward_failures", 21)
    assert "judge failed on 50%" in finding.message


@pytest.mark.parametrize(
    ("settings", "is_found"),
    [
        ({"data": [[{"role": "user", "content": text}] for text in tiny.PROMPTS]}, True),
        ({"stop": ["abcabc"]}, True),
        ({}, False),
    ],
)
def test_completions_that_should_end_and_never_do(train, settings, is_found):
    run = train(steps=3, max_new_tokens=2, **settings)
    assert ("truncation" in kinds(read_history(run.folder))) == is_found


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    "target",
    [
        "run",
        "run/",
        ".",
        "run/metrics.jsonl",
        "run/evals.jsonl",
        "prompts.jsonl",
        "own.html",
        "link",
    ],
)
def test_a_report_replaces_nothing_else(cli, run, target):
    Path("own.html").write_text("<!doctype html>\n<title>Notes · afterword</title>")
    Path("link").symlink_to("run")
    before = files()
    status, _, err = cli("doctor", "run", "--report", target)
    assert status == 2 and "--report" in err and files() == before


def test_a_report_replaces_an_earlier_one(cli, run):
    assert cli("doctor", "run", "--report", "page")[0] == 0
    Path("run").rename("renamed")
    assert cli("doctor", "renamed", "--report", "page")[0] == 0
    assert "<title>renamed" in Path("page").read_text(encoding="utf-8")
