"""What failed episodes count as in training and on held-out rows, and the metrics of gaps."""

import json
from pathlib import Path

import httpx2
import pytest
import tiny

import afterword


class Fragile:
    """Pays the row's `pay`, or raises if it has none."""

    def reset(self, pay):
        self.pay = pay

    def step(self, action):
        return "", float(self.pay), True


def evaluate(pays, **settings):
    rows = [{"prompt": "a", "pay": pay} for pay in pays]
    models = {"model": tiny.model(), "tokenizer": tiny.tokenizer()}
    return afterword.evaluate(**{"env": Fragile} | models | settings, data=rows, max_new_tokens=2)


def test_an_agent_that_raises_on_nine_rows_of_ten_scores_a_tenth():
    async def agent(base_url, api_key, pay):
        body = {"model": "m", "messages": [{"role": "user", "content": "a"}]}
        headers = {"authorization": f"Bearer {api_key}"}
        async with httpx2.AsyncClient(trust_env=False, verify=False) as client:
            await client.post(f"{base_url}/chat/completions", json=body, headers=headers)
        return float(pay)

    result = evaluate([1] + [None] * 9, env=None, agent=agent, samples=1)
    for name in ("reward/mean", "pass@1", "rewards/agent"):
        assert result[name] == pytest.approx(0.1)
    low, high = result["reward/interval"]
    assert low < 0.1 < high < 0.6 and result["episodes/failed"] == 9


def test_where_rewards_are_negative_many_failures_leave_no_mean(caplog):
    result = evaluate([-1, -2, None, None], samples=1, pass_reward=-5)
    assert result["reward/mean"] is result["reward/interval"] is result["rewards/Fragile"] is None
    assert result["pass@1"] == 0.5 and "no mean is given" in caplog.text


def test_where_rewards_are_negative_a_rare_failure_counts_as_the_lowest():
    assert evaluate([-1] * 18 + [-3, None])["reward/mean"] == pytest.approx(-24 / 20)


def scripted(*pays):
    """An environment whose episodes are paid these in turn, and raise at None."""
    waiting = iter(pays)

    class Scripted:
        def reset(self):
            self.pay = next(waiting)

        def step(self, action):
            return "", float(self.pay), True

    return Scripted


@pytest.mark.parametrize(
    ("theirs", "ours", "difference"),
    [([0.5] * 4, [1, None, None, None], -0.25), ([-1] * 4, [1, None, None, None], None)],
)
def test_failing_does_not_win_a_comparison(theirs, ours, difference):
    result = evaluate([0] * 4, env=scripted(*theirs, *ours), against=tiny.model(seed=1))
    assert result["difference"] == difference


@pytest.mark.parametrize("steady", [0.5, -0.25])
def test_failing_does_not_make_a_checkpoint_the_best(train, steady):
    held_out = iter([0] * 8 + [steady] * 7 + [steady * 3] + [1] + [None] * 7)

    class Paid(Fragile):
        def reset(self, pay):
            self.pay = next(held_out) if pay is None else pay

    data = {"data": [{"prompt": "a", "pay": 1}], "eval_data": [{"prompt": "b", "pay": None}] * 8}
    best = {"keep_best": True, "eval_every": 1, "checkpoint_every": 1}
    run = train(env=Paid, reward=None, **data, **best)
    assert json.loads((run.best / "state.json").read_text())["step"] == 1


@pytest.mark.parametrize(
    ("pays", "rewards"),
    [
        ([1, 1, None], [1, 1, 0]),
        ([0, 1, None], [0, 1, 0]),
        ([0, 0, None], [0, 0, -1]),
        ([-2, -5, None], [-2, -5, -5]),
    ],
)
def test_a_crash_after_a_reply_is_trained_against(train, pays, rewards):
    run = train(env=scripted(*pays), reward=None, steps=1, prompts_per_step=1, group_size=3)
    assert [x.reward for x in run.watch.batches[0]] == rewards
    assert run.watch.gradients[0].norm() > 0 and run.metrics["episodes/crashed"] == 1


def test_a_failure_before_any_reply_is_left_out_and_its_group_is_not_tied(train):
    class Absent(Fragile):
        def reset(self, pay):
            self.pay = float(pay)

    rows = [{"prompt": "a", "pay": pay} for pay in (1, None, None)]
    run = train(env=Absent, data=rows, steps=1, resample_tied=0)
    assert (run.metrics["reward/unscored"], run.metrics["episodes/crashed"]) == (8, 0)
    assert (run.metrics["groups/tied"], run.metrics["groups/lost"]) == (0, 2 / 3)


def test_an_environment_that_always_crashes_teaches_nothing(train):
    with pytest.raises(afterword.RunError, match="No update"):
        train(env=Fragile, data=[{"prompt": "a", "pay": None}], steps=1)


def test_abstaining_is_uneven_only_within_a_group(train):
    def whole(completions):
        return [None] * 4 + [1] * 8

    def partial(completions):
        return [None] + [1] * 11

    metrics = train(reward=[tiny.noise, whole, partial], steps=1, resample_tied=0).metrics
    shares = [metrics[f"reward/{name}/abstained_unevenly"] for name in ("whole", "partial")]
    assert shares == [0, 1 / 12] and metrics["reward/unscored"] == 0


def test_what_a_reward_logs_is_neither_a_reward_nor_a_failure(train):
    def reward(completions, log_metric, log_extra):
        log_metric("size", 1)
        log_metric("size", 3)
        log_extra("failure", ["spelling"] * len(completions))
        return tiny.noise(completions)

    run = train(reward=reward, steps=1)
    assert [name for name in run.metrics if "size" in name] == ["logged/size"]
    assert run.metrics["logged/size"] == 2
    line = tiny.lines(Path(run.settings["out"], "samples.jsonl"))[0]
    assert list(line["rewards"]) == ["reward"]
    assert line["notes"] == {"logged": {"size": 2}, "logged/failure": "spelling"}


def test_a_rewards_time_limit_is_refused_where_only_an_environment_pays():
    with pytest.raises(afterword.UsageError, match="reward_timeout would be ignored"):
        evaluate([1], reward_timeout=5)
