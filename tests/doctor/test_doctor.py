"""Each finding on a real small run with that fault planted, and none on healthy runs."""

import json
from pathlib import Path

import pytest
import tiny
from scipy import stats

from afterword.doctor.findings import findings
from afterword.doctor.history import RunHistory, read_history
from afterword.doctor.learning import verdict
from afterword.model.policy import Policy
from afterword.rollouts.summary import reward_interval
from afterword.sampling.sampler import PolicySampler
from afterword.trajectory import Trajectory


def letters(completions):
    """Many completions are right, so learning it needs no collapse."""
    return [sum(c in "abcdefgh" for c in text[:3]) / 3 for text in completions]


def split(prompts, completions):
    return [
        ("a" if p in tiny.PROMPTS else "?") in c for p, c in zip(prompts, completions, strict=True)
    ]


def lengths(sign):
    return lambda completion_ids: [sign * len(ids) for ids in completion_ids]


def smooth():
    return tiny.model(initializer_range=0.02)


def terse():
    return tiny.fixed_logits_model([2.5 * (token == 2) for token in range(tiny.VOCABULARY)])


FAST = {"reward": tiny.share_of_a, "lr": 0.03, "group_size": 8, "steps": 25}
PLANTED = {
    "tied_groups": {"reward": "regex:x", "steps": 4},
    "entropy_collapse": FAST,
    "runaway_kl": FAST | {"kl_coef": 1e-4},
    "stale_replay": {
        "algorithm": "klpo",
        "updates_per_batch": 6,
        "klpo_route": "token",  # the published settings, which have no fixed point
        "klpo_beta": 0.1,
        "baseline": "none",
        "normalize_advantages": False,
        "lr": 0.03,
        "max_sampler_kl": 99,
        "max_age": 9,
    },
    "heavy_clipping": {"update_epochs": 6, "lr": 0.003},
    "length_bias": {
        "reward": lengths(-1),
        "max_new_tokens": 30,
        "lr": 0.02,
        "group_size": 8,
        "steps": 12,
    },
    "truncation": {
        "model": terse,
        "reward": lengths(1),
        "max_new_tokens": 10,
        "lr": 0.05,
        "steps": 14,
    },
    "repetition": FAST | {"max_new_tokens": 12},
    "held_out_gap": {
        "reward": split,
        "eval_data": [a + b for a in "ab" for b in "0123456789"],
        "eval_samples": 8,
        "lr": 0.01,
        "steps": 21,
        "group_size": 8,
    },
    "weak_critic": {"algorithm": "ppo", "value_lr": 0, "steps": 20},
    "no_thinking_spans": {"kl_coef": 0.1, "think_kl_weight": 0, "think_tags": ["<x>", "</x>"]},
}


def stale_sampler(policy):
    """Keeps the first weights, and says that they are the policy's newest."""

    class Stale(Policy):
        version = property(lambda _: policy.version, lambda *_: None)

    return PolicySampler(Stale(smooth(), tiny.tokenizer()))


@pytest.mark.parametrize("kind", [*PLANTED, "sampler_mismatch"])
def test_a_planted_fault_is_found_and_warned_of_once(train, monkeypatch, capsys, kind):
    settings = {"model": smooth, "steps": 8} | PLANTED.get(kind, {"lr": 0.05})
    if kind == "sampler_mismatch":
        monkeypatch.setattr("afterword.engine.engine.PolicySampler", stale_sampler)
    run = train(**settings | {"model": settings["model"]()})
    found = {finding.kind: finding for finding in findings(read_history(run.folder))}
    assert 1 <= found[kind].step <= run.step
    assert capsys.readouterr().err.count(found[kind].message[-40:]) == 1


def test_healthy_runs_raise_at_most_one_false_alarm(train, capsys):
    algorithms = [
        "dapo",
        "grpo",
        "gspo",
        "cispo",
        "ppo",
        "rloo",
        "reinforce_pp",
        "dr_grpo",
        "klpo",
        "grpo_tis",
    ]
    verdicts = []
    for seed, algorithm in enumerate(2 * algorithms):
        settings = {
            "steps": 21,
            "lr": 4e-3,
            "group_size": 10,
            "max_new_tokens": 4,
            "eval_data": ["ba", "dc", "gg"],
        }
        run = train(model=smooth(), reward=letters, algorithm=algorithm, seed=seed, **settings)
        verdicts.append(verdict(read_history(run.folder))[0])
    assert capsys.readouterr().err.count("Warning") <= 1
    assert verdicts.count(True) >= 17


@pytest.mark.parametrize(("method", "kinds"), [("rl", ["entropy_collapse"]), ("supervised", [])])
def test_entropy_may_fall_in_a_supervised_stage(method, kinds):
    settings = {"memory": True, "stages": [{"method": "rl"}, {"method": method}]}
    lines = [{"step": i, "stage": 2, "entropy": 0.5**i, "reward/mean": 0.2} for i in range(1, 16)]
    assert [x.kind for x in findings(RunHistory(Path(), settings, lines, []))] == kinds


@pytest.mark.parametrize(("level", "kinds"), [(0.5, ["held_out_gap"]), (0.99, [])])
def test_held_out_reward_that_is_already_high_need_not_rise(level, kinds):
    lines = [{"step": i, "reward/mean": i / 30} for i in range(1, 31)]
    score = {"reward/mean": level, "reward/interval": [level - 0.01, level + 0.01]}
    history = RunHistory(Path(), {}, lines, [{"step": step} | score for step in (0, 30)])
    assert [x.kind for x in findings(history)] == kinds


def interval(rewards):
    return reward_interval(
        [
            Trajectory(prompt_ids=(1,), response_ids=(2,), reward=reward, group=group)
            for group, reward in enumerate(rewards)
        ]
    )


@pytest.mark.parametrize("right", [0, 1, 100, 199, 200])
def test_the_interval_of_a_success_rate_is_wilsons(right):
    expected = stats.binomtest(right, 200).proportion_ci(method="wilson")
    assert interval([float(i < right) for i in range(200)]) == pytest.approx(expected, abs=1e-3)


def test_the_interval_of_other_rewards_is_students():
    rewards = [-1.0, 0.5, 3.0, 0.25]
    assert interval(rewards) == pytest.approx(stats.ttest_1samp(rewards, 0).confidence_interval())


def test_the_command(cli):
    tiny.train("tied", reward="regex:x", steps=12)
    tiny.train("short")
    status, out, _ = cli("doctor", "tied", "--json")
    result = json.loads(out)
    assert status == 0 and result["learning"] is False and Path("tied/report.html").exists()
    assert (result["findings"][0]["kind"], result["findings"][0]["step"]) == ("tied_groups", 1)
    assert json.loads(cli("doctor", "short", "--json")[1])["learning"] is None
    assert "no sign that it is learning" in cli("doctor", "tied", "short")[1]
    assert "short" in Path("comparison.html").read_text()
    assert cli("doctor", "nowhere")[0] == 2


def test_a_trl_run(cli):
    logged = [
        {"step": 10 * i, "reward": i / 20 + i % 2 / 50, "entropy": 0.5**i, "loss": 0.0}
        for i in range(1, 16)
    ]
    Path("trl/checkpoint-150").mkdir(parents=True)
    state = {"log_history": [*logged, {"step": 150, "train_runtime": 1}]}
    Path("trl/checkpoint-150/trainer_state.json").write_text(json.dumps(state))
    result = json.loads(cli("doctor", "trl", "--json")[1])
    assert result["learning"] and [f["kind"] for f in result["findings"]] == ["entropy_collapse"]
