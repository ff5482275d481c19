"""What a run logs of each sample for the view: its advantage, its length and its row's columns."""

import json
from datetime import date

import numpy as np
import pytest
import tiny

from afterword.rollouts.sample_log import logged_samples
from afterword.trajectory import Trajectory


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "rloo"},
        {"algorithm": "klpo", "normalize_advantages": False, "baseline": "leave_one_out"},
    ],
)
def test_a_run_logs_advantages_and_columns(train, settings):
    rows = [{"prompt": prompt, "shelf": number} for number, prompt in enumerate(tiny.PROMPTS)]
    run = train(data=rows, eval_data=rows[::-1], steps=1, **settings)
    lines = tiny.lines(run.folder / "samples.jsonl")
    rewards = np.array([x["reward"] for x in lines]).reshape(3, 4)
    others = (rewards.sum(1, keepdims=True) - rewards) / 3
    assert [x["advantage"] for x in lines] == pytest.approx((rewards - others).ravel(), rel=1e-3)
    assert [x["tokens"] for x in lines] == [len(x.action_ids) for x in run.watch.batches[0]]
    held_out = tiny.lines(run.folder / "eval_samples.jsonl")
    assert not any("advantage" in x for x in held_out)
    assert sum("columns" in x for x in lines) == 3
    for line in lines[::4] + held_out:
        assert line["columns"] == {"shelf": tiny.PROMPTS.index(line["prompt"])}


def test_a_sample_that_is_not_trained_has_no_advantage(train):
    run = train(steps=1, mask_truncated=True, max_new_tokens=20)
    lines = tiny.lines(run.folder / "samples.jsonl")
    assert {(x["finish"], "advantage" in x) for x in lines} == {("eos", True), ("length", False)}


def test_columns_are_short_strict_json_and_hold_no_key(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "k3y-0f-th3-s34rch")
    prompt = [{"role": "user", "content": "Tide?"}]
    columns = {
        "prompt": prompt,
        "question": "Tide?",
        "document": "x" * 1990 + "k3y-0f-th3-s34rch" + "y" * 10**6,
        "tests": ["assert f(1)"] * 1000,
        "odd": [float("nan"), np.int64(3), date(2020, 1, 2), b"\0", object()],
    }
    sample = Trajectory(prompt_ids=(1,), response_ids=(2,), prompt=prompt, columns=columns)
    logged = logged_samples(1, [sample])[0]["columns"]
    assert list(logged) == ["document", "tests", "odd"]
    assert logged["odd"] == ["NaN", 3, "2020-01-02", "<bytes>", "<object>"]
    assert len(json.dumps(logged, allow_nan=False)) < 4500 and "k3y" not in logged["document"]
