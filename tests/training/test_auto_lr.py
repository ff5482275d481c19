"""`--lr auto`: what it measures, how it steers, resuming, and the doctor's advice."""

import copy
import json

import pytest
import small_runs
import tiny
import torch

import afterword
from afterword import UsageError
from afterword.distributed.group import ProcessGroup
from afterword.doctor.findings import findings
from afterword.doctor.history import RunHistory
from afterword.engine.auto_lr import AutoLR
from afterword.engine.optimizer import Optimizer
from afterword.settings.optimizer import OptimizerSettings


def metrics(run):
    return tiny.lines(run.folder / "metrics.jsonl")


def test_a_resized_update_equals_one_made_at_that_rate():
    settings = OptimizerSettings(weight_decay=0.3, warmup_steps=3)
    torch.manual_seed(0)
    start, inputs = torch.nn.Linear(3, 2).double(), torch.randn(2, 4, 3).double()

    def weights(second_lr, resized_to=None):
        layer = copy.deepcopy(start)
        optimizer = Optimizer({"policy": (layer, 0.1)}, settings, ProcessGroup(), 100)
        for step, lr in enumerate((0.1, second_lr), 1):
            optimizer.lrs["policy"] = lr
            layer(inputs[step - 1]).square().sum().backward()
            optimizer.step(step)
        for lr in resized_to or ():
            optimizer.resize_last_step("policy", lr, 2)
        return layer.state_dict()

    torch.testing.assert_close(weights(0.5, [2.0, 0.02]), weights(0.02), atol=1e-12, rtol=0)


class PlainKL(afterword.Callback):
    """Half the mean squared change that each step's first update makes in the probed log-probs."""

    def __init__(self):
        self.kls = {}

    def on_batch(self, run, trajectories):
        self.probed = trajectories[::4]
        self.before = self.logprobs(run.model)

    def on_update(self, run):
        change = self.logprobs(run.model) - self.before
        self.kls.setdefault(run.step, float(change.square().mean()) / 2)

    @torch.no_grad()
    def logprobs(self, model):
        found = []
        for x in self.probed:
            ids = torch.tensor([x.prompt_ids + x.response_ids], device=model.device)
            logits = model(ids).logits[0, len(x.prompt_ids) - 1 : -1] / x.temperature
            found.append(logits.log_softmax(-1).gather(1, ids[0, len(x.prompt_ids) :, None]))
        return torch.cat(found)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7},
        {"algorithm": "ppo", "minibatches": 2},
        {"algorithm": "klpo", "updates_per_batch": 2, "lora_rank": 2},
        {"max_lag": 1},
    ],
)
def test_the_logged_kl_is_the_updates_own_and_near_its_target(train, settings):
    lines = metrics(train(lr="auto", steps=3, callbacks=[plain := PlainKL()], **settings))
    first, later = (pytest.approx(plain.kls[step], rel=1e-3) for step in (1, 3))
    assert [x["update/kl"] for x in lines] == [first, None, later]
    first, later = (x["update/kl"] / x["update/target_kl"] for x in lines[::2])
    assert 1 / 1.5 <= first <= 1.5 and later <= 4


@pytest.mark.parametrize(("gap", "passes"), [(0.0, 1), (0.1, 2)])
def test_the_samplers_logprobs_save_a_pass_only_where_they_agree(train, monkeypatch, gap, passes):
    class Coarse(PlainKL):
        def on_batch(self, run, trajectories):
            super().on_batch(run, trajectories)
            made.clear()
            for x in trajectories:
                vars(x)["sampler_logprobs"] = tuple(y - gap for y in x.sampler_logprobs)

    made, measure = [], AutoLR._logprobs
    monkeypatch.setattr(AutoLR, "_logprobs", lambda *a: made.append(a) or measure(*a))
    last = train(lr="auto", steps=3, callbacks=[plain := Coarse()]).metrics
    assert last["update/kl"] == pytest.approx(plain.kls[3], rel=1e-3)
    assert len(made) - last["update/resizes"] == passes


def test_the_rate_follows_the_model_and_step_kl(train):
    def first_lr(spread, **settings):
        model = tiny.model(initializer_range=spread)
        return train(model=model, lr="auto", steps=1, **settings).metrics["lr"]

    assert first_lr(0.02) > 10 * first_lr(1.0)
    assert 6 < first_lr(0.2, step_kl=1e-3) / first_lr(0.2, step_kl=1e-5) < 16


def test_an_update_that_overshoots_is_scaled_back(tmp_path):
    tiny.train(tmp_path, lr="auto", steps=2, checkpoint_every=1)
    file = tmp_path / "checkpoints/step-000002/state.json"
    state = json.loads(file.read_text())
    state["auto_lr"]["lr"] *= 50
    file.write_text(json.dumps(state))
    last = tiny.train(tmp_path, lr="auto", steps=3, resume=True, checkpoint_every=1).metrics
    assert last["update/resizes"] and last["update/kl"] <= 4 * last["update/target_kl"]


def test_the_schedule_still_shapes_the_rate(train):
    plain, warmed = (train(lr="auto", steps=1, warmup_steps=n).metrics for n in (0, 4))
    assert warmed["update/target_kl"] == pytest.approx(plain["update/target_kl"] / 16)
    assert warmed["lr"] < plain["lr"] / 2


def uneven(completions, trainer_state):
    """Every group ties in the first step, and nothing is scored in the third."""
    special = {0: [0.0] * len(completions), 2: [None] * len(completions)}
    return special.get(trainer_state.global_step) or tiny.noise(completions)


def test_steps_with_nothing_to_learn_leave_the_rate_alone(train):
    tied, first, unscored, _ = metrics(train(lr="auto", reward=uneven, steps=4))
    assert tied["update/kl"] is unscored["update/kl"] is None and tied["lr"] == 0.00019
    assert 1 / 1.5 <= first["update/kl"] / first["update/target_kl"] <= 1.5


@pytest.mark.parametrize(
    ("name", "event", "step", "call"), [("ppo", "on_gradient", 5, 2), ("klpo", "on_batch", 3, 1)]
)
def test_it_resumes_bit_for_bit(tmp_path, name, event, step, call):
    """PPO fails between two updates, when the first has changed the rate."""
    settings = {"lr": "auto", "reward": uneven, "checkpoint_every": 0, "resume": True, "steps": 6}
    small_runs.train(name, tmp_path / "whole", **settings)
    crash = small_runs.on(event, step, small_runs.crash, call)
    with pytest.raises(ZeroDivisionError):
        small_runs.train(name, tmp_path / "broken", callbacks=[crash], **settings)
    small_runs.train(name, tmp_path / "broken", **settings)
    small_runs.assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_findings_name_step_kl_in_place_of_the_rate(tmp_path):
    lines = [{"step": step, "kl": 3.0} for step in range(1, 9)]
    for lr, cure in (("auto", "lower step_kl"), (0.1, "lower lr")):
        (finding,) = findings(RunHistory(tmp_path, {"lr": lr}, lines, []))
        assert cure in finding.message


def test_the_command_stores_it_and_repeats_it(cli, model_folder):
    task = [
        "--data",
        "prompts.jsonl",
        "--reward",
        "regex:a",
        "--steps",
        "1",
        "--max-new-tokens",
        "6",
        "--no-report",
    ]
    assert cli("train", "--model", model_folder, *task, "--lr", "auto", "--out", "run")[0] == 0
    assert cli("train", "--config", "run/config.toml", "--out", "again")[0] == 0
    assert tiny.lines("again/metrics.jsonl")[0]["update/kl"] > 0
    status, _, error = cli("train", "--out", "run", "--resume", "--steps", 2, "--lr", 0.1)
    assert status == 2 and "lr" in error


def test_step_kl_needs_a_steered_rate(train, tmp_path):
    with pytest.raises(UsageError, match="step_kl would be ignored: it needs lr auto"):
        train(step_kl=0.1)
    with pytest.raises(UsageError, match="it needs a policy-gradient method or KLPO"):
        small_runs.train("sft", tmp_path, lr=None, step_kl=0.1)
