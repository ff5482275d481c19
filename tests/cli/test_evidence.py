"""pass@k, the paired difference, and the saved samples."""

import json
import runpy
from itertools import combinations
from math import comb
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import afterword
from afterword import UsageError
from afterword.inference.statistics import paired_difference, pass_at_k, pass_metrics

SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/evaluation/coverage.py"))


@given(st.lists(st.booleans(), min_size=1, max_size=8))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(passes):
    expected = [fmean(map(any, combinations(passes, k + 1))) for k in range(len(passes))]
    assert pass_at_k(len(passes), sum(passes)) == pytest.approx(expected)


def test_pass_at_k_holds_for_many_samples():
    assert pass_at_k(2000, 3)[999] == pytest.approx(1 - comb(1997, 1000) / comb(2000, 1000))


def test_an_unscored_sample_does_not_pass():
    assert pass_metrics({0: [1.0], 1: [0.5, 0.9]}, 2, 1.0) == {"pass@1": 0.25, "pass@2": 0.5}
    assert pass_metrics({}, 1, 1.0) == {"pass@1": None}


def test_the_interval_is_that_of_a_paired_t_test_over_the_shared_rows():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 9, 3))
    rows = dict(enumerate(ours.tolist())), dict(reversed(list(enumerate(theirs.tolist()))[2:]))
    found, test = paired_difference(*rows), stats.ttest_rel(ours[2:].mean(1), theirs[2:].mean(1))
    assert found["difference"] == pytest.approx((ours - theirs)[2:].mean())
    assert found["difference/interval"] == pytest.approx(list(test.confidence_interval()))
    assert found["difference/prompts"] == 7


def test_few_prompts_do_not_prove_that_two_models_are_equal():
    right = {row: [1.0] for row in range(20)}
    low, high = paired_difference(right, right)["difference/interval"]
    assert low == -high < -0.05
    assert paired_difference({0: [1.0]}, right)["difference/interval"] is None
    assert paired_difference({}, right)["difference"] is None


@pytest.mark.parametrize("case", ["right or wrong", "right or wrong, rare", "probabilities"])
def test_the_interval_covers_the_true_difference(case):
    assert 0.93 <= SIMULATION["coverage"](SIMULATION["CASES"][case]) <= 0.97


def test_eval_agrees_with_the_samples_that_it_saves(cli, model_folder):
    for part in (tiny.model(seed=1), tiny.tokenizer()):
        part.save_pretrained("other")
    flags = ["--data", "prompts.jsonl", "--reward", "regex:[ab]", "--max-new-tokens", 5]
    flags += ["--samples", 3, "--save-samples", "new/samples.jsonl"]
    alone = json.loads(cli("eval", "--model", "other", *flags)[1])
    status, out, err = cli("eval", "--model", model_folder, "--against", "other", *flags)
    assert status == 0, err
    result, lines = json.loads(out), tiny.lines("new/samples.jsonl")
    ours, theirs = (
        np.array([x["reward"] for x in lines if x["model"] == name]).reshape(6, 3)
        for name in (model_folder, "other")
    )
    assert all(x["prompt"] == tiny.PROMPTS[x["row"]] for x in lines)
    assert result["difference"] == pytest.approx((ours - theirs).mean()) != 0
    low, high = result["difference/interval"]
    assert low < result["difference"] < high
    assert [name for name in result if name.startswith("pass@")] == ["pass@1", "pass@2", "pass@3"]
    assert result["pass@1"] == pytest.approx(ours.mean())
    assert result["pass@3"] == pytest.approx(ours.max(1).mean())
    for name in ("reward/mean", "pass@2"):
        assert result[f"against/{name}"] == alone[name]


def test_a_model_does_not_differ_from_itself(caplog):
    def reward(prompts, completions):
        scores = zip(prompts, tiny.noise(completions), strict=True)
        return [None if prompt == "e" else score for prompt, score in scores]

    models = {"model": tiny.model(), "against": tiny.model(), "tokenizer": tiny.tokenizer()}
    settings = models | {"data": tiny.PROMPTS, "reward": reward, "max_new_tokens": 4}
    result = afterword.evaluate(**settings)
    assert (result["difference"], result["difference/interval"]) == (0, [0, 0])
    assert "leaves out 1 of 6 prompts" in caplog.text and "pass@1" not in result
    assert afterword.evaluate(**settings, samples=2, pass_reward=0)["pass@1"] == 1
    with pytest.raises(UsageError, match="pass_reward would be ignored"):
        afterword.evaluate(**settings, pass_reward=0.5)


@pytest.mark.parametrize("file", ["prompts.jsonl", "notes.txt", ".", "notes.txt/samples.jsonl"])
def test_saved_samples_replace_nothing_else(cli, file):
    Path("notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    flags = ["--data", "prompts.jsonl", "--reward", "exact", "--save-samples", file]
    status, _, err = cli("eval", "--model", "never-loaded/", *flags)
    assert status == 2 and "Choose another --save-samples" in err
    assert before == {path: path.read_bytes() for path in Path().iterdir()}
