"""The plan for memory: dry runs, what it chooses, and what it refuses."""

import copy
import json
import re
import shlex
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import small_runs
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import afterword
from afterword import UsageError
from afterword.methods.klpo.records import Recording
from afterword.methods.policy_gradient.method import build
from afterword.methods.request import read_request
from afterword.model.backends.reference.backend import Backend
from afterword.training.lifecycle.setup import MethodBuilder
from afterword.training.plan import estimate as estimates
from afterword.training.plan.choose import choose
from afterword.training.plan.estimate import MemoryChoice
from afterword.training.plan.target import GB, Target

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "eos_token_id": 2,
}
LONG = {"data": ["abc 12 " * 20] * 8, "reward": "regex:a", "max_new_tokens": 1024}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A folder with the config of Llama 3.1 8B, a tokenizer as large as its own, and no weights."""
    folder = tmp_path_factory.mktemp("8b")
    transformers.LlamaConfig(**LLAMA_8B).save_pretrained(folder)
    others = map(chr, range(0x10000, 0x10000 + LLAMA_8B["vocab_size"] - tiny.VOCABULARY))
    tiny.tokenizer([*tiny.LETTERS, *others]).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """About as many weights in fewer layers, to which adapters are quickly added."""
    folder, sizes = tmp_path_factory.mktemp("wide"), {"num_hidden_layers": 8, "vocab_size": 64}
    sizes |= {"hidden_size": 8192, "intermediate_size": 32_768}
    transformers.LlamaConfig(**LLAMA_8B | sizes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def no_weights(monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("weights were loaded")

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(refuse))


@pytest.fixture
def dry(tmp_path, monkeypatch):
    """Dry-run one of the small runs."""

    def plan(out, **settings):
        defaults = {"data": tiny.PROMPTS, "reward": tiny.noise, "group_size": 4, "lr": 1e-3}
        defaults |= {"max_new_tokens": 6, "prompts_per_step": 3, "device": "cpu", "quiet": True}
        if not isinstance(settings["model"], str):
            defaults["tokenizer"] = tiny.tokenizer()
        return afterword.train(out=out, dry_run=True, **defaults | settings)

    def run(name, **settings):
        with monkeypatch.context() as patch:
            patch.setattr(tiny, "train", plan)
            return small_runs.train(name, **{"out": tmp_path / "dry"} | settings)

    return run


def agent(base_url, api_key):
    raise AssertionError("a dry run plays no episode")


@pytest.mark.parametrize("name", small_runs.METHODS)
def test_every_method_dry_runs_without_weights_or_files(
    dry, name, model_folder, no_weights, tmp_path
):
    plan = dry(name, model=model_folder, **{"teacher": model_folder} if name == "distill" else {})
    assert plan["fits"] and plan["advice"] is None and not list(tmp_path.iterdir())
    assert plan["settings"]["max_batch_tokens"] == (24 if name == "ppo" else 1536)
    assert plan["settings"]["activation_checkpointing"] is False
    has_no_cache = name in ("sft", "ilql", "dpo", "reward_model", "memory")
    assert ("kv_cache_gb" not in plan["settings"]) == has_no_cache


def test_an_agents_run_is_planned_for_all_its_turns_and_for_those_sampled_ahead(wide, no_weights):
    settings = LONG | {"model": wide, "agent": agent, "device_memory": 500, "device": "cuda"}
    kinds = {"max_turns": 1}, {"max_turns": 4}, {"max_turns": 4, "max_lag": 1}
    one, four, ahead = (
        afterword.train(**settings | x, dry_run=True)["memory_gb"]["sampling"] for x in kinds
    )
    assert one + 10 < four < ahead - 10


def test_a_dry_run_leaves_a_live_model_and_the_generators_alone(dry):
    model = tiny.model()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    settings = {"data": tiny.PROMPTS, "reward": tiny.noise, "max_new_tokens": 6, "lora_rank": 2}
    state = torch.get_rng_state()
    afterword.train(model=model, tokenizer=tiny.tokenizer(), dry_run=True, **settings)
    assert torch.get_rng_state().equal(state)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": "math", "answer_column": "solution"}, "solution"),
        ({"data": ["a" * 300]}, "has a prompt of 300 tokens"),
        ({"lora_targets": ["q_prj"]}, "Did you mean 'q_proj'"),
        ({"data": [{"prompt": [{"role": "user"}]}]}, "content"),
        ({"device": "cuda"}, "--device-memory"),
    ],
)
def test_a_dry_run_finds_mistakes(dry, model_folder, no_weights, monkeypatch, settings, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match=message):
        dry("dapo-lora", model=model_folder, **settings)


def test_an_8b_model_fits_24_gb_with_lora_and_not_in_full(cli, large, no_weights):
    command = "train", "--model", large, "--data", "prompts.jsonl", "--reward", "math"
    command += "--max-new-tokens", 1024, "--dry-run", "--device-memory", 24
    status, out, err = cli(*command)
    full = json.loads(out)
    assert status == 0 and not full["fits"] and full["peak_gb"] > 16 * 8.03
    assert "does not fit" in err
    cure, peak = re.search(r"It would fit with (.*?) \((.*?) GB\)", full["advice"]).groups()
    assert cure == "--lora-rank 16"
    lora = json.loads(cli(*command, *shlex.split(cure))[1])
    assert lora["fits"] and lora["peak_gb"] == pytest.approx(float(peak), abs=0.06)
    assert lora["settings"]["frozen_precision"] == "bf16"
    # 8.03 billion weights of 2 bytes, and 42 million of 4 in the adapters.
    assert lora["memory_gb"]["weights"] == pytest.approx(16.06 + 0.168, abs=0.01)


@pytest.mark.parametrize("is_given", [True, False])
def test_a_run_that_cannot_fit_is_refused_before_loading(
    train, wide, no_weights, tmp_path, monkeypatch, is_given
):
    pretend_memory(monkeypatch, 1000 if is_given else 16)
    with pytest.raises(UsageError, match=r"does not fit.*--lora-rank 16 --frozen-precision nf4"):
        train(model=wide, device_memory=16 if is_given else None, **LONG)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({}, r"--shard, under torchrun on \d such GPUs"),
        ({"lora_rank": 4, "max_batch_tokens": 10**5}, "with max_batch_tokens left to the plan"),
        ({"max_batch_tokens": 10**5}, "with --lora-rank 16, and max_batch_tokens left to the plan"),
    ],
)
def test_the_advice_suits_the_run(wide, no_weights, settings, cure):
    plan = afterword.train(model=wide, device_memory=80, dry_run=True, **LONG | settings)
    assert not plan["fits"] and re.search(cure, plan["advice"])


def test_a_run_whose_weights_fit_is_not_refused_on_an_estimate(train, monkeypatch, capsys):
    pretend_memory(monkeypatch, 0.01)
    # Records of completions that never ended early would be ten times the memory.
    monkeypatch.setattr(Recording, "held_bytes", lambda *_: 0.1 * GB)
    assert train(algorithm="klpo").step == 2
    assert "may not fit" in capsys.readouterr().err


def pretend_memory(monkeypatch, gb):
    monkeypatch.setattr(Backend, "total_bytes", lambda _: gb * GB)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))


@pytest.fixture(scope="module")
def estimate(wide):
    settings = LONG | {"model": wide, "lora_rank": 16, "lora_alpha": 32, "dry_run": True}
    request = read_request({}, None, settings | {"precision": "bf16", "frozen_precision": "bf16"})
    return MethodBuilder(build, request, gpu(80)).dry()[1].estimate


def gpu(gb):
    return Target(torch.device("cuda"), gb * GB, gb * GB, True, 1)


FIXED = st.fixed_dictionaries(
    {},
    optional={
        "max_batch_tokens": st.integers(1, 20_000),
        "activation_checkpointing": st.booleans(),
        "kv_cache_gb": st.floats(0.1, 20),
    },
)


@given(gb=st.floats(15, 100), fixed=FIXED)
def test_a_choice_keeps_what_is_given_and_fits_if_any_does(estimate, gb, fixed):
    estimate = copy.copy(estimate)
    estimate.target = gpu(gb)
    choice, smallest = choose(estimate, fixed), MemoryChoice(1, True, 0.001)._replace(**fixed)
    assert choice._replace(**fixed) == choice
    fits, can = (estimate.memory(x).peak <= gb * GB for x in (choice, smallest))
    assert fits == can


def test_a_run_follows_its_plan_learns_the_same_and_keeps_it_on_a_resume(
    train, tmp_path, monkeypatch
):
    def two_steps(out, **settings):
        sizes = {"data": [x * 16 for x in tiny.PROMPTS], "prompts_per_step": 6}
        return tiny.train(tmp_path / out, checkpoint_every=1, **sizes | settings)

    free = two_steps("free")
    assert "max_batch_tokens" not in free.settings and not free.settings["activation_checkpointing"]
    # A tiny model's activations would not show beside the libraries.
    monkeypatch.setattr(estimates, "_RUNTIME", 0)
    tight = two_steps("tight", device_memory=0.0015)
    assert tight.settings["activation_checkpointing"] and tight.settings["max_batch_tokens"] < 1536
    assert tiny.relative_gap(tight.watch.gradients[0], free.watch.gradients[0]) < 1e-5
    two_steps("broken", device_memory=0.0015, steps=1)
    two_steps("broken", resume=True)
    small_runs.assert_same_run(tmp_path / "broken", tmp_path / "tight")
    roomy = two_steps("broken", resume=True, steps=3, device_memory=10)
    assert (
        "max_batch_tokens" not in roomy.settings and not roomy.settings["activation_checkpointing"]
    )


def test_a_dry_run_checks_a_resume(train, model_folder):
    run = train(model=model_folder, checkpoint_every=1)
    again = partial(
        afterword.train, out=run.folder, data=tiny.PROMPTS, reward=tiny.noise, dry_run=True
    )
    assert again(resume=True, steps=5)["settings"]["steps"] == 5
    with pytest.raises(UsageError, match="Cannot resume: group_size was 4"):
        again(resume=True, group_size=2)
    with pytest.raises(UsageError, match="already holds a run"):
        again(model=model_folder)
