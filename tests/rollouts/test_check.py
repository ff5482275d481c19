"""`eval_reward` scores held-out rows, ranks checkpoints, and is never trained on."""

import json
import tomllib
from statistics import fmean

import pytest
import small_runs
import tiny
import torch

import afterword
from afterword import UsageError
from afterword.rollouts.evaluation import outscores

HELD_OUT = ["ba", "dc", "h"]


def length(completions, log_extra):
    log_extra("why", ["counted"] * len(completions))
    return [len(text) for text in completions]


class Crashing:
    def reset(self, prompt):
        self.prompt = prompt

    def step(self, action):
        if self.prompt == "h":
            raise ValueError("on purpose")
        return "", 1.0, True


def test_the_check_scores_each_held_out_sample_and_changes_no_weight(train):
    checked = train(eval_data=HELD_OUT, eval_samples=2, eval_reward=length)
    plain = train(eval_data=HELD_OUT, eval_samples=2)
    assert torch.equal(checked.watch.gradients[-1], plain.watch.gradients[-1])
    logs, plain_logs = small_runs.logs(checked.folder), small_runs.logs(plain.folder)
    assert logs["samples.jsonl"] == plain_logs["samples.jsonl"]
    assert all(x["prompt"] == tiny.PROMPTS[x["row"]] for x in logs["samples.jsonl"])
    last = [x for x in logs["eval_samples.jsonl"] if x["step"] == 2]
    assert [x["row"] for x in last] == [0, 0, 1, 1, 2, 2]
    assert [x["check"] for x in last] == [len(x["completion"]) for x in last]
    assert all(x["notes"] == {"check/why": "counted"} for x in last)
    assert checked.metrics["eval/check/mean"] == fmean(x["check"] for x in last)
    assert plain_logs["evals.jsonl"][-1].items() < logs["evals.jsonl"][-1].items()
    assert not any("check" in x for x in plain_logs["eval_samples.jsonl"])


def test_the_best_checkpoint_goes_by_the_check(train):
    def rising(completions, trainer_state):
        return [trainer_state.global_step + x for x in tiny.noise(completions)]

    def peaked(completions, trainer_state):
        return [-abs(trainer_state.global_step - 2)] * len(completions)

    settings = {"eval_data": HELD_OUT, "eval_every": 1, "keep_best": True, "steps": 3}
    run = train(reward=rising, eval_reward=peaked, **settings)
    assert json.loads((run.best / "state.json").read_text())["step"] == 2


def test_a_failed_episode_counts_against_the_check(train):
    run = train(env=Crashing, reward=None, eval_data=HELD_OUT, eval_reward="regex:", steps=1)
    assert run.metrics["eval/check/mean"] == pytest.approx(2 / 3)
    whole = {"check/mean": -0.8, "check/min": -1.0}
    crashed = {"check/mean": -0.7, "check/min": -0.7, "check/unscored": 9, "episodes/failed": 9}
    assert outscores(whole, crashed | {"samples": 10}, "check")


def test_eval_prints_the_check_and_its_difference(model_folder):
    settings = {"data": HELD_OUT, "reward": tiny.noise, "max_new_tokens": 4, "device": "cpu"}
    ours = afterword.evaluate(
        model=model_folder, against=model_folder, eval_reward=length, **settings
    )
    theirs = afterword.evaluate(model=model_folder, **settings | {"reward": length})
    assert ours["check/mean"] == ours["against/check/mean"] == theirs["reward/mean"]
    assert ours["check/interval"] == theirs["reward/interval"] and ours["check/difference"] == 0


def test_a_check_is_stored_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "check.py").write_text("from tiny import noise")
    settings = {"eval_data": HELD_OUT, "checkpoint_every": 1}
    tiny.train("run", steps=1, eval_reward="check.py:noise", **settings)
    config = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert config["eval_reward"] == [f"{tmp_path / 'check.py'}:noise"]
    assert "eval/check/mean" in tiny.train("run", resume=True, **settings).metrics


def test_a_check_needs_held_out_rows(train):
    with pytest.raises(UsageError, match="eval_reward would be ignored: it needs eval_data"):
        train(eval_reward="regex:a")
