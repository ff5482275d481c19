"""The C++ kernels against transformers' own layers, in values and gradients."""

import logging
import shutil
from unittest import mock

import pytest
import tiny
import torch
from comparing import assert_same, assert_sampler_matches, fast_and_plain, ragged_batches, scored
from hypothesis import given
from transformers.models.llama import modeling_llama

from afterword.policy.fast import FastPath
from afterword.policy.kernels import attention, layers, library

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

ATTENTION = {"attend", "attend_back", "decode"}
NORM = {"norm", "norm_back"}
ROTARY = {"rotate_float32", "rotate_back_float32"}
GATE = {"gated_float32", "gated_back_float32"}
ALL = ATTENTION | NORM | ROTARY | GATE

# Each model, and the kernels that compute what it does.
MODELS = {
    "grouped keys": ("llama", {"head_dim": 32}, ALL),
    "wide heads": ("llama", {"head_dim": 64, "num_key_value_heads": 4, "mlp_bias": True}, ALL),
    "narrow heads": ("llama", {"head_dim": 8}, ALL - ATTENTION),
    "another activation": ("llama", {"head_dim": 32, "hidden_act": "gelu"}, ALL - GATE),
    "normed queries": ("qwen3", {"head_dim": 32, "num_key_value_heads": 1}, ALL),
    "biased queries": ("qwen2", {"head_dim": 32}, ALL),
    "no rotation": ("gpt2", {"n_embd": 64, "n_head": 2}, ATTENTION),
    "window": ("mistral", {"head_dim": 32, "sliding_window": 6}, ALL - ATTENTION),
    "window out of reach": ("mistral", {"head_dim": 32, "sliding_window": 200}, ALL),
    "window reached in sampling": ("mistral", {"head_dim": 32, "sliding_window": 25}, ALL),
    "cap": ("gemma2", {"head_dim": 32, "attn_implementation": "eager"}, ROTARY),
    "interleaved rotation": ("cohere", {"head_dim": 32}, ATTENTION | GATE),
}


def policies(name, lora=False, dtype=torch.float32):
    kind, options, _ = MODELS[name]

    def new_model():
        model = tiny.model(kind, **options)
        for part, weight in model.named_parameters():
            if "norm" in part or "bias" in part:  # they start at 1 and 0, which hides mistakes
                weight.data += 0.2 * torch.randn_like(weight)
        return model

    pair = fast_and_plain(new_model, lora, dtype)
    assert isinstance(pair[0].path, FastPath)
    return pair


@pytest.fixture
def kernels_used(monkeypatch):
    """Gives the names of the kernels that were called since it was last asked."""
    spy = mock.Mock(wraps=library.call)
    monkeypatch.setattr(attention, "call", spy)
    monkeypatch.setattr(layers, "call", spy)

    def names():
        found = {call.args[0] for call in spy.call_args_list}
        spy.reset_mock()
        return found

    return names


@needs_compiler
@pytest.mark.parametrize(
    ("name", "lora"), [*((name, False) for name in MODELS), ("biased queries", True)]
)
def test_kernels_equal_the_plain_path_and_serve_only_what_they_compute(name, lora, kernels_used):
    fast, plain = policies(name, lora)
    kernels_used()
    assert_same(fast, plain, tiny.ragged_rows())
    assert_sampler_matches(fast, plain)
    unreached = {"attend_back"} if name == "window reached in sampling" else set()
    assert kernels_used() == MODELS[name][2] - unreached


@pytest.fixture(scope="module")
def llamas():
    return policies("grouped keys")


@needs_compiler
@given(rows=ragged_batches(longest=70))  # on both sides of a tile of 32 queries
def test_any_ragged_batch(llamas, rows):
    assert_same(*llamas, rows)


@needs_compiler
def test_bfloat16_is_close(kernels_used):
    fast, plain = policies("grouped keys", dtype=torch.bfloat16)
    ours, theirs = (scored(policy, tiny.ragged_rows())[0] for policy in (fast, plain))
    assert {"gated_back_bfloat16", "rotate_back_bfloat16"} <= kernels_used()
    assert 0 < (ours.logprobs - theirs.logprobs).abs().mean() < 0.05
    assert tiny.relative_gap(tiny.flat_gradient(fast), tiny.flat_gradient(plain)) < 0.1


@needs_compiler
def test_threads_give_the_result_of_one(llamas):
    rows = [row for seed in range(6) for row in tiny.ragged_rows(seed)]  # enough to wake them
    torch.set_num_threads(2)
    try:
        assert_same(*llamas, rows)
        assert_sampler_matches(*llamas)
    finally:
        torch.set_num_threads(1)


@needs_compiler
def test_the_models_file_is_left_as_it_was(llamas):
    original = modeling_llama.apply_rotary_pos_emb
    with pytest.raises(KeyError), llamas[0].fixed_weights():
        assert modeling_llama.apply_rotary_pos_emb is not original
        raise KeyError
    assert modeling_llama.apply_rotary_pos_emb is original


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_torch_does_the_same(compiler, monkeypatch, caplog, kernels_used):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(library, "_library", library.cache(library._library.__wrapped__))
    with caplog.at_level(logging.INFO, "afterword"):
        fast, plain = policies("grouped keys")
        assert_same(fast, plain, tiny.ragged_rows())
        assert_sampler_matches(fast, plain)
    assert not kernels_used()
    assert caplog.text.count(f"CXX is '{compiler}'") == 1
