"""A run of several tasks: their settings, shares, scales, metrics and resuming."""

import json
import tomllib
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
import small_runs
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import afterword
from afterword import UsageError
from afterword.methods.common.reward_scales import RewardScales
from afterword.methods.registry import train_settings
from afterword.rollouts.evaluation import outscores
from afterword.rollouts.task_metrics import combined, each_task
from afterword.rollouts.task_order import TaskSchedule
from afterword.settings.config_file import storable
from afterword.trajectory import Trajectory

LETTERS = {"name": "letters", "data": tiny.PROMPTS, "reward": tiny.noise, "weight": 2}
DIGITS = {"name": "digits", "data": ["1", "22", "33", "4 4"], "reward": "regex:[0-4]"}
GAME = {"name": "game", "data": ["g", "gg"], "env": small_runs.Forgetful, "max_new_tokens": 3}


def mixing(*tasks):
    return {"tasks": list(tasks), "data": None, "reward": None}


def parsed(*tasks, **settings):
    return train_settings({"model": "m", "out": "o", "tasks": list(tasks)} | settings)


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5), st.integers(0, 60))
def test_shares_follow_the_weights_from_any_position(weights, start):
    schedule = TaskSchedule(weights)
    whole = schedule.take(0, start + 20)
    assert schedule.take(start, 20) == whole[start:]
    for task, weight in enumerate(weights):
        due = len(whole) * weight / sum(weights)
        assert abs(whole.count(task) - due) <= max(1, len(weights) / 2)


def test_each_task_has_its_own_rows_reward_limit_and_metrics(train):
    digits = DIGITS | {"max_new_tokens": 2, "eval_data": ["5", "6", "7"], "eval_reward": "regex:5"}
    run = train(**mixing(LETTERS | {"eval_data": ["ba", "h"]}, digits), eval_samples=2)
    logs = small_runs.logs(run.folder)
    for line in logs["samples.jsonl"]:
        task = {"letters": LETTERS, "digits": DIGITS}[line["task"]]
        assert line["prompt"] == task["data"][line["row"]]
        assert list(line["rewards"]) == ["noise" if task is LETTERS else "regex"]
    batch = run.watch.batches[-1]
    assert max(len(x.action_ids) for x in batch if x.task == "digits") == 2
    assert max(len(x.action_ids) for x in batch if x.task == "letters") == 6
    for name, share in {"letters": 2 / 3, "digits": 1 / 3}.items():
        assert run.metrics[f"tasks/{name}/share"] == share
        own = fmean(x.reward for x in batch if x.task == name)
        assert run.metrics[f"tasks/{name}/reward"] == own
    held_out = [x for x in logs["eval_samples.jsonl"] if x["step"] == 2]
    assert [x["group"] for x in held_out[::2]] == [0, 1, 2, 3, 4]
    assert all(("check" in x) == (x["task"] == "digits") for x in held_out)
    means = [fmean(x["reward"] for x in part) for part in (held_out[:4], held_out[4:])]
    assert [run.metrics[f"eval/tasks/{x}/reward"] for x in ("letters", "digits")] == means
    assert run.metrics["eval/reward/mean"] == pytest.approx(fmean(means, [2, 1]))
    assert run.metrics["eval/samples"] == 10


def test_one_task_is_a_plain_run_and_one_of_no_weight_is_only_watched(train):
    plain = train(eval_data=["ba"])
    letters = LETTERS | {"eval_data": ["ba"]}
    small_runs.assert_same_run(train(**mixing(letters)).folder, plain.folder)
    watched = {"name": "digits", "weight": 0, "eval_data": ["1"], "reward": "regex:1"}
    run = train(**mixing(letters, watched))
    assert torch.equal(run.watch.gradients[-1], plain.watch.gradients[-1])
    assert run.metrics["eval/reward/mean"] == plain.metrics["eval/reward/mean"]
    assert run.metrics["eval/tasks/digits/samples"] == 1


@pytest.mark.parametrize(
    "method",
    [
        {"algorithm": "dapo"},
        {"algorithm": "dr_grpo"},
        {"algorithm": "rloo"},
        {"algorithm": "ppo"},
        {"algorithm": "reinforce_pp"},
        {"advantage": "reinforce_pp_group"},
        {"algorithm": "klpo"},
        {"algorithm": "klpo", "baseline": "running"},
        {"algorithm": "klpo", "updates_per_batch": 2},
    ],
    ids=lambda method: "-".join(map(str, method.values())),
)
def test_a_rewards_scale_and_offset_change_no_update(train, method):
    def loud(completions):
        return [1000 * x - 5000 for x in tiny.noise(completions)]

    runs = [
        train(**mixing(LETTERS, DIGITS | {"reward": reward}), **method, lr=1e-6)
        for reward in (tiny.noise, loud)
    ]
    for quiet_gradient, loud_gradient in zip(*(x.watch.gradients for x in runs), strict=True):
        assert tiny.relative_gap(loud_gradient, quiet_gradient) < 1e-4


@pytest.mark.parametrize("successes", [0, 1, 16, 31])
def test_rewards_of_zero_and_one_keep_about_their_scale(successes):
    rewards = [1.0] * successes + [0.0] * (32 - successes)
    batch = [Trajectory(prompt_ids=(), response_ids=(), reward=x) for x in rewards]
    assert 0.8 <= RewardScales(is_mixed=True).update(batch)[0].unit <= 1


def test_resampling_keeps_the_share_of_a_task_that_always_ties(train):
    run = train(**mixing(LETTERS, DIGITS | {"reward": "regex:x"}), resample_tied=2, steps=1)
    assert Counter(x.task for x in run.watch.batches[0]) == {"letters": 8, "digits": 4}
    sampled = Counter(x["task"] for x in tiny.lines(run.folder / "samples.jsonl"))
    assert sampled == {"letters": 8, "digits": 12}


@pytest.mark.parametrize(
    ("name", "tasks", "settings"),
    [
        ("ppo", [LETTERS, DIGITS, GAME], {}),
        ("klpo", [LETTERS, DIGITS], {}),
        ("grpo", [LETTERS, DIGITS], {"max_lag": 1, "resample_tied": 0}),
        ("distill", [LETTERS | {"reward": None}, DIGITS | {"reward": None}], {}),
    ],
    ids=["ppo", "klpo", "lag", "distill"],
)
def test_a_resume_is_exact(tmp_path, name, tasks, settings):
    settings = mixing(*tasks) | {"prompts_per_step": 2, "steps": 3} | settings
    small_runs.train(name, tmp_path / "whole", **settings)
    crash = [small_runs.on("on_batch", 2, small_runs.crash)]
    with pytest.raises(ZeroDivisionError):
        small_runs.train(name, tmp_path / "broken", callbacks=crash, **settings)
    # Samples that were drawn ahead are drawn again, with newer weights.
    small_runs.train(name, tmp_path / "broken", resume=True, **settings)
    ours, theirs = (tiny.lines(tmp_path / x / "samples.jsonl") for x in ("broken", "whole"))
    assert [(x["task"], x["row"]) for x in ours] == [(x["task"], x["row"]) for x in theirs]
    if "max_lag" not in settings:
        small_runs.assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_config_resumes_by_itself_and_refuses_changed_rows(cli, model_folder):
    Path("digits.txt").write_text("1\n22\n")
    Path("reward.py").write_text("from tiny import noise")
    Path("run.toml").write_text(
        'max_new_tokens = 3\nreward = "reward.py:noise"\ntrackers = "none"\n'
        '[[tasks]]\nname = "letters"\ndata = "prompts.jsonl"\n'
        '[[tasks]]\nname = "digits"\ndata = "digits.txt"\nreward = "regex:1"\nweight = 3\n'
    )
    start = ["train", "--config", "run.toml", "--model", model_folder, "--out", "run"]
    status, _, err = cli(*start, "--steps", 1)
    assert status == 0 and "over 2 prompts of digits" in " ".join(err.split()), err
    stored = tomllib.loads(Path("run/config.toml").read_text())
    assert stored["tasks"][0] == {"name": "letters", "data": str(Path("prompts.jsonl").resolve())}
    resume = ["train", "--out", "run", "--resume", "--steps"]
    assert cli(*resume, 2)[0] == 0
    Path("run.toml").write_text(Path("run.toml").read_text().replace("weight = 3", "weight = 4"))
    assert "Cannot resume: tasks was" in cli(*start, "--resume")[2]
    Path("digits.txt").write_text("1\n23\n")
    assert "the rows of task digits's data have changed" in " ".join(cli(*resume, 3)[2].split())


def test_a_tasks_keys_are_masked_and_its_tools_are_named(tmp_path):
    (tmp_path / "t.py").touch()
    agent = {"name": "a", "data": "d", "agent_command": "run --api-key abc123def456"}
    tools = {"name": "b", "data": "d", "tools": [f"{tmp_path}/t.py:f"], "reward": "exact"}
    stored = storable(parsed(agent, tools).in_effect())["tasks"]
    assert stored[0]["agent_command"] == "run --api-key <hidden>"
    assert stored[1]["tools"] == tools["tools"]


def test_a_task_falls_back_on_the_run_and_its_own_way_replaces_the_runs():
    own = {"name": "b", "tools": ["t.py:f"], "reward": "exact"}
    shared = {"data": "d", "env": "e.py:E", "reward": ["math", "exact"], "reward_weights": [1, 2]}
    first, second = (
        x.settings for x in parsed({"name": "a"}, own, **shared, max_turns=3).by_task()
    )
    assert (first.episodes.env, first.rewards.reward_weights) == ("e.py:E", [1, 2])
    assert (second.episodes.env, second.rewards.reward_weights) == (None, None)
    assert second.episodes.max_turns == 3 and second.inputs.data == "d"


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"name": "letters"}, {}, "two tasks are called letters"),
        ({"name": "a/b"}, {}, "in task 2: it needs a name"),
        ({"weight": -1}, {}, "in task 2: weight cannot be -1"),
        ({"lr": 1}, {}, "give any other beside `tasks`"),
        ({"data": None}, {}, "In the task digits: data is missing"),
        ({"reward": None}, {}, "In the task digits: reward is missing"),
        ({"max_turns": 2}, {}, "In the task digits: max_turns would be ignored"),
        ({"weight": 0}, {}, "data would be ignored: it needs a weight above 0"),
        ({"weight": 0, "data": None}, {}, "has no eval_data"),
        ({}, {"reward": "math"}, "reward would be ignored: it needs a task that does not set"),
        ({}, {"max_turns": 2}, "max_turns would be ignored"),
        ({}, {"keep_best": True}, "keep_best would be ignored"),
        ({}, {"algorithm": "sft"}, "would be ignored by the algorithm sft"),
    ],
)
def test_mistakes_are_refused(train, changes, settings, message):
    with pytest.raises(UsageError, match=message):
        train(**mixing(LETTERS, DIGITS | changes) | settings)


def test_eval_gives_each_task_what_it_gets_alone(model_folder, tmp_path):
    shared = {"model": model_folder, "max_new_tokens": 4, "samples": 2, "device": "cpu"}
    tasks = [LETTERS, json.dumps(DIGITS)]
    file = tmp_path / "samples.jsonl"
    both = afterword.evaluate(tasks=tasks, against=model_folder, save_samples=file, **shared)
    alone = afterword.evaluate(data=DIGITS["data"], reward=DIGITS["reward"], **shared)
    assert alone.items() < each_task(both)["digits"].items()
    passes = [both[f"tasks/{name}/pass@2"] for name in ("letters", "digits")]
    assert both["pass@2"] == pytest.approx(fmean(passes, [2, 1])) and both["difference"] == 0
    assert Counter(x["task"] for x in tiny.lines(file)) == {"letters": 24, "digits": 16}


def test_a_store_keeps_its_tasks_and_their_scales_apart(train, tmp_path, model_folder):
    def loud(completions):
        return [1000 * x for x in tiny.noise(completions)]

    shared = {"model": model_folder, "prompts_per_step": 2, "group_size": 2, "device": "cpu"}
    runs = []
    for reward, lengths in ((tiny.noise, [3]), (loud, [1, 2])):
        tasks, store = [LETTERS, DIGITS | {"reward": reward}], tmp_path / reward.__name__
        for steps in lengths:
            afterword.collect(tasks=tasks, out=store, steps=steps, max_new_tokens=3, **shared)
        unset = dict.fromkeys(["data", "reward", "max_new_tokens"])
        runs.append(train(model=model_folder, rollouts=store, steps=1, **unset))
    assert runs[0].metrics["tasks/digits/share"] == 1 / 3
    assert tiny.relative_gap(*(run.watch.gradients[0] for run in runs)) < 1e-4


def test_the_best_checkpoint_is_not_chosen_by_the_loudest_reward():
    def evaluation(loud, quiet):
        tasks = {
            "loud": {"reward/mean": loud, "reward/std": 100.0},
            "quiet": {"reward/mean": quiet, "reward/std": 0.5},
        }
        return combined(tasks, {"loud": 1, "quiet": 1})

    assert outscores(evaluation(500.0, 0.6), evaluation(505.0, 0.3))
    assert not outscores(evaluation(400.0, 0.4), evaluation(505.0, 0.3))


def test_the_interval_of_the_total_adds_its_margins_in_squares():
    first = {"reward/mean": 1.0, "reward/interval": [0.4, 1.6]}
    second = {"reward/mean": 3.0, "reward/interval": [2.2, 3.8]}
    total = combined({"a": first, "b": second}, {"a": 5, "b": 5})
    assert total["reward/interval"] == pytest.approx([1.5, 2.5])
