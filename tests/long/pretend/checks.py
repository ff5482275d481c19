"""What test_pretend_device.py runs. Here `auto` is the pretend device."""

import device
import on_device
import peft
import pytest
import small_runs
import tiny
import torch

import afterword
from afterword.methods.registry import ALGORITHMS, algorithm_name
from afterword.model.backends import choose
from afterword.model.forward.fast import FastPath
from afterword.model.policy import Policy
from afterword.sampling.runner import Runner


@pytest.fixture(autouse=True)
def pretending(monkeypatch):
    monkeypatch.setattr(choose, "_ACCELERATOR", "pretend")
    monkeypatch.setattr(peft.peft_model, "infer_device", lambda: "cpu")
    assert choose.choose_device("auto").type == "pretend"


@pytest.fixture
def waits(monkeypatch):
    """How often each of the sampler's steps waits for the device."""
    seen, step = [], Runner.step

    def counted(runner, *arguments):
        assert runner.policy.device.type == "pretend"
        before = device.count_waits()
        step(runner, *arguments)
        seen.append(device.count_waits() - before)

    monkeypatch.setattr(Runner, "step", counted)
    return seen


def test_the_device_has_cudas_rules():
    ones = torch.ones(3, 3, device="pretend")
    with pytest.raises(RuntimeError, match="on the CPU"):
        ones.index_select(0, torch.tensor([0]))
    for wait in (ones.cpu, ones.sum().item, lambda: ones[ones > 0], lambda: ones.new_tensor([1])):
        before = device.count_waits()
        wait()
        assert device.count_waits() > before
    with torch.autocast("pretend", torch.bfloat16):
        assert (ones @ ones).dtype == torch.bfloat16
        assert (ones @ ones).softmax(0).dtype == torch.float32


def test_no_method_is_left_out():
    tested = {ALGORITHMS[algorithm_name(values)] for values in small_runs.METHODS.values()}
    assert tested == set(ALGORITHMS.values())


@pytest.mark.parametrize("method", small_runs.METHODS)
def test_the_gradient_is_the_cpus(method, tmp_path):
    assert on_device.gradient_gap(method, tmp_path, "auto") < 1e-4


@pytest.mark.parametrize("method", small_runs.METHODS)
def test_it_trains_resumes_and_evaluates_with_one_wait_a_token(
    method, tmp_path, model_folder, waits
):
    assert on_device.resumes_exactly(method, tmp_path, "auto", precision="bf16", deterministic=True)
    trained = str(tmp_path / "broken")
    job = {"model": trained, "data": tiny.PROMPTS, "reward": tiny.noise, "max_new_tokens": 4}
    if method == "reward_model":
        job |= {"model": model_folder, "reward": f"model:{trained}"}
    elif method == "memory":
        job |= {"data": tiny.EPISODES}
    assert abs(afterword.evaluate(**job)["reward/mean"]) > 0
    assert max(waits) == 1


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("dapo-lora", {"frozen_precision": "bf16", "activation_checkpointing": True}),
        ("dapo-lora", {"max_lag": 1}),
        ("klpo-lora", {"correction": "moment"}),
    ],
)
def test_other_settings_train_and_wait_once_too(method, settings, tmp_path, waits):
    run = small_runs.train(method, tmp_path, device="auto", precision="bf16", steps=2, **settings)
    assert all(gradient.isfinite().all() for gradient in run.watch.gradients)
    assert run.watch.gradients[-1].any() and max(waits) == 1


def test_other_ways_to_draw_wait_once_too(model_folder, waits):
    options = {"top_k": 9, "top_p": 0.9, "forbidden_pairs": [(x, 7) for x in range(20)]}
    afterword.evaluate(
        model=model_folder, data=tiny.PROMPTS, reward=tiny.noise, max_new_tokens=4, **options
    )
    assert max(waits) == 1


def test_without_the_setting_a_resume_is_not_exact(tmp_path):
    assert not on_device.resumes_exactly("memory", tmp_path, "auto")


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "lfm2", "gpt_oss"])
def test_other_families_keep_the_fast_path(kind, caplog):
    model = tiny.model(kind, **tiny.HYBRIDS.get(kind, {})).to("pretend")
    assert isinstance(Policy(model, tiny.tokenizer(), torch.bfloat16).path, FastPath), caplog.text


def test_large_biases_leave_the_sampler_close_to_the_trainer(tmp_path):
    options = {"device": "auto", "precision": "bf16", "max_new_tokens": 24, "steps": 1}
    run = tiny.train(tmp_path, model=tiny.with_large_biases(), **options)
    assert run.metrics["mismatch/mean"] < 0.02
