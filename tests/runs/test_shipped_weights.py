"""What is saved keeps what was learnt: in bfloat16, as one adapter, and with no merged copy."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import small_runs
import tiny
import torch
import transformers
from as_trained import assert_opens_as_trained, logprobs, margin, opened_by, trained
from hypothesis import given
from hypothesis import strategies as st

import afterword
from afterword import UsageError
from afterword.distributed.group import ProcessGroup
from afterword.model.io.rounding import stochastically_rounded
from afterword.sampling.remote.weights import WeightFiles

QUICK = {"precision": "fp32", "device": "cpu", "fast_path": False}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=3e-5, rtol=0)


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def weights_in(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@given(st.floats(-(2.0**100), 2.0**100, width=32))
def test_rounding_gives_a_neighbour_and_is_right_on_average(value):
    rounded = stochastically_rounded(torch.full((100, 100), value), "a").double()
    step = max(abs(value) * 2**-7, 2**-133)
    assert len(rounded.unique()) <= 2 and (rounded - value).abs().max() < step
    assert abs(rounded.mean() - value) <= 0.025 * step


def test_rounding_leaves_every_bfloat16_and_depends_on_the_name_alone():
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    rounded = stochastically_rounded(every.float(), "a")
    torch.testing.assert_close(rounded, every, atol=0, rtol=0, equal_nan=True)
    weight = torch.randn(30, 40).t()
    first, again, other = (stochastically_rounded(weight, name) for name in "aab")
    assert first.equal(again) and not first.equal(other)
    torch.testing.assert_close(first.float(), weight, atol=0, rtol=2**-7)


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "lora_targets": ["up_proj", "down_proj"]}])
def test_bfloat16_keeps_a_small_update(lora, tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    for part in (tiny.model(intermediate_size=1024).bfloat16(), tiny.tokenizer()):
        part.save_pretrained(base)
    lr = 1e-4 if lora else 3e-5
    trained("sft", run, 1, model=base, lr=lr, save_precision="bf16", checkpoint_every=1, **lora)
    checkpoint, start = run / "checkpoints/step-000001", weights_in(base)
    exact = weights_in(afterword.export(checkpoint, out=tmp_path / "exact"))
    saved = weights_in(run / "model")

    def kept(weights):
        change = {k: exact[k] - x for k, x in start.items()}
        along = sum(((weights[k].float() - x) * change[k]).sum() for k, x in start.items())
        return along / sum(x.square().sum() for x in change.values())

    assert kept({name: x.bfloat16() for name, x in exact.items()}) < 0.3
    assert kept(saved) == pytest.approx(1, abs=0.1)
    assert all(saved[k][exact[k] == x].equal(x[exact[k] == x]) for k, x in start.items())
    again = afterword.export(checkpoint, out=tmp_path / "again", save_precision="bf16")
    torch.testing.assert_close(weights_in(again), saved, atol=0, rtol=0)


def test_a_server_gets_the_weights_that_the_matmuls_use(model_folder, tmp_path):
    policy = opened_by(afterword.Engine, model=model_folder, **QUICK | {"precision": "bf16"})
    written = WeightFiles(tmp_path, ProcessGroup(), is_adapter=False).write(policy)
    own = dict(policy.model.named_parameters())
    assert all(x.equal(own[name].bfloat16()) for name, x in weights_in(written.folder).items())


def test_the_adapters_of_three_runs_become_one_over_the_first_base(model_folder, tmp_path):
    first, second, third = (tmp_path / name for name in "abc")
    trained("sft", first, 1, model=model_folder, lora_rank=2, lora_targets=["q_proj", "up_proj"])
    settings = {"lora_rank": 3, "lora_alpha": 1, "checkpoint_every": 1}
    trained("sft", second, 1, model=first, **settings)
    below = second / "checkpoints/step-000001"
    expected = trained("sft", third, 1, model=below, lora_rank=1, lora_targets=["v_proj"])
    out = afterword.export(third, out=tmp_path / "out", adapter=True)
    for run in (first, second, third):
        shutil.rmtree(run)
    config = json.loads((out / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"]) == (model_folder, 6)
    assert_close(logprobs(peft.AutoPeftModelForCausalLM.from_pretrained(out)), expected)
    assert_close(logprobs(opened_by(afterword.load, out, **QUICK).model), expected)


def test_a_reward_model_on_a_warm_start_keeps_its_head(model_folder, tmp_path):
    trained("sft", tmp_path / "warm", 1, model=model_folder, lora_rank=2)
    settings = {"model": tmp_path / "warm", "lora_rank": 2, "steps": 1, **QUICK}
    run = small_runs.train("reward_model", tmp_path / "run", **settings)
    out = afterword.export(run.folder, out=tmp_path / "out", adapter=True)
    shutil.rmtree(tmp_path / "warm")
    assert margin(out) == pytest.approx(run.evaluations[-1]["margin"], abs=1e-5)


def test_an_adapter_on_a_rounded_copy_stays_on_it(model_folder, tmp_path):
    warm, run = tmp_path / "warm", tmp_path / "run"
    trained("sft", warm, 1, model=model_folder, lora_rank=2, save_precision="bf16")
    expected = trained("sft", run, 1, model=warm / "model", lora_rank=2)
    out = afterword.export(run, out=tmp_path / "out", adapter=True)
    assert_close(logprobs(opened_by(afterword.load, out, **QUICK).model), expected)


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr("afterword.training.lifecycle.merged_copy.LARGE", 1000)


@pytest.mark.parametrize(
    ("method", "holding"), [("ilql", "lora-fp32"), ("reward_model", "lora-bf16")]
)
def test_every_command_opens_a_run_with_no_merged_copy(
    method, holding, all_are_large, model_folder, tmp_path
):
    assert_opens_as_trained(method, holding, model_folder, tmp_path)
    assert not list(tmp_path.glob("run/model/model*.safetensors"))


def test_the_copy_is_asked_for_or_declined_and_model_still_loads(
    all_are_large, model_folder, tmp_path
):
    settings = {"model": model_folder, "lora_rank": 2, "resume": True}
    stages = [(None, False), (True, True), (None, True), (False, False)]
    for step, (asked, is_merged) in enumerate(stages, 1):
        expected = trained("sft", tmp_path, step, save_merged=asked, **settings)
        names = {path.name for path in (tmp_path / "model").iterdir()}
        for name in ("config.json", "model.safetensors"):
            assert (name in names) == is_merged != (f"adapter_{name}" in names)
        assert_close(logprobs(in_transformers(tmp_path / "model")), expected)


def test_only_an_adapter_on_a_named_base_goes_without_the_copy(all_are_large, train, model_folder):
    assert (train(lora_rank=2, steps=1, fast_path=False).folder / "model/config.json").exists()
    for settings, name in [
        ({"lora_rank": 2}, "save_merged"),
        ({"model": model_folder}, "save_merged"),
        ({"model": model_folder, "lora_rank": 2, "save_precision": "bf16"}, "save_precision"),
    ]:
        with pytest.raises(UsageError, match=f"{name} would be ignored"):
            train(save_merged=False, **settings)
