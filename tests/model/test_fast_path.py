"""The fast path against the plain one, in values and gradients."""

import copy
from types import SimpleNamespace

import pytest
import small_runs
import tiny
import torch
from comparing import assert_same, assert_sampler_matches, fast_and_plain, ragged_batches, scored
from hypothesis import given

from afterword.model.backends.cpu import matmul
from afterword.model.backends.cpu.backend import CpuBackend
from afterword.model.forward.fast import FastPath
from afterword.model.policy import Policy
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler
from afterword.trajectory import Trajectory

FAST = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {},
    "gpt2": {},
    "gemma2": {
        "sliding_window": 5,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 2,
        "attn_implementation": "eager",
    },
    "mistral": {"sliding_window": 6},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "phi": {},
    "gptj": {"rotary_dim": 4},
    **tiny.HYBRIDS,
}
SLOW = {"bloom": {}, "mamba": {"state_size": 4}}


def policies(kind, lora=False, dtype=torch.float32):
    return fast_and_plain(lambda: tiny.model(kind, **(FAST | SLOW)[kind]), lora, dtype)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", FAST)
def test_fast_path_equals_plain_path(kind, lora):
    fast, plain = policies(kind, lora)
    assert isinstance(fast.path, FastPath)
    # There a change of the weights' last bit moves the plain path's own gradient by 3e-4.
    rtol = 1e-3 if lora and kind == "qwen3_5_text" else 1e-4
    assert_same(fast, plain, tiny.ragged_rows(), rtol)
    assert_sampler_matches(fast, plain)


def test_rows_leave_the_sampler_at_different_times():
    rows = assert_sampler_matches(*policies("llama"))
    assert len({len(row.response_ids) for row in rows}) > 2


@pytest.mark.parametrize("kind", SLOW)
def test_other_models_are_right_on_a_slower_path_and_say_so(kind, caplog):
    policy, plain = policies(kind)
    assert policy.path.own_cache
    assert caplog.text.count("takes a slower path") == 1
    assert_sampler_matches(policy, plain)
    together = policy(tiny.ragged_rows()).logprobs
    alone = torch.cat([plain([row]).logprobs for row in tiny.ragged_rows()])
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


def test_a_window_that_the_model_ignores_is_not_applied():
    policy, plain = (
        Policy(tiny.model(sliding_window=40), tiny.tokenizer(), fast=fast) for fast in (True, False)
    )
    assert_same(policy, plain, tiny.ragged_rows())


def test_an_odd_head_falls_back(caplog):
    model = tiny.model()
    model.register_forward_hook(
        lambda _, __, output: setattr(output, "logits", output.logits.sin())
    )
    assert not isinstance(Policy(model, tiny.tokenizer()).path, FastPath)
    assert "changes its logits" in caplog.text


def test_any_module_with_logits_trains(train):
    class Bigram(torch.nn.Embedding):
        def forward(self, input_ids, use_cache):
            return SimpleNamespace(logits=super().forward(input_ids))

    run = train(model=Bigram(tiny.VOCABULARY, tiny.VOCABULARY))
    assert run.metrics["mismatch/max"] < 1e-5 and run.metrics["grad_norm"] > 0


@pytest.fixture(scope="module")
def gemmas():
    return policies("gemma2")


@given(rows=ragged_batches(longest=12))
def test_any_ragged_batch(gemmas, rows):
    assert_same(*gemmas, rows)


@pytest.mark.skipif(not matmul._HAS_ONEDNN, reason="needs oneDNN")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_other_vendors_products_are_right_too(kind, monkeypatch):
    monkeypatch.setattr(matmul, "_AVOID_MKL", not matmul._AVOID_MKL)
    assert_same(*policies(kind), tiny.ragged_rows())


def test_head_chunks_and_tiles_change_nothing(monkeypatch):
    monkeypatch.setattr(CpuBackend, "matmul_logits", 17 * tiny.VOCABULARY)
    monkeypatch.setattr(CpuBackend, "softmax_logits", 5 * tiny.VOCABULARY)
    assert_same(*policies("phi"), tiny.ragged_rows())


def test_linear_attention_loses_no_more_in_bfloat16_than_by_its_own_forward():
    """This tiny model's gradient is too sensitive to rounding for a fixed bound."""
    fast, exact = policies("qwen3_5_text", dtype=torch.bfloat16)
    own = Policy(copy.deepcopy(exact.model), tiny.tokenizer(), torch.bfloat16, fast=False)
    for policy in (fast, own, exact):
        scored(policy, tiny.ragged_rows())
    ours, theirs, right = map(tiny.flat_gradient, (fast, own, exact))
    assert tiny.relative_gap(ours, right) < 1.5 * tiny.relative_gap(theirs, right)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "lfm2"])
def test_bfloat16_is_close_and_its_gradient_is_float32(kind):
    fast, plain = policies(kind, dtype=torch.bfloat16)
    assert isinstance(fast.path, FastPath)
    ours, theirs = (scored(policy, tiny.ragged_rows())[0] for policy in (fast, plain))
    assert 0 < (ours.logprobs - theirs.logprobs).abs().mean() < 0.05
    assert tiny.flat_gradient(fast).dtype == torch.float32
    assert tiny.relative_gap(tiny.flat_gradient(fast), tiny.flat_gradient(plain)) < 0.1


def test_bfloat16_tells_apart_likely_tokens_whose_logits_are_large():
    logits = torch.tensor([40.1, 40.0, 39.9, *[0.0] * (tiny.VOCABULARY - 3)])  # in steps of 0.25
    model = tiny.model("gpt2", tie_word_embeddings=False)
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.fill_(1.0)
        model.lm_head.weight.zero_()
        model.lm_head.weight[:3, 0] = 40.0
        model.lm_head.weight[:3, 1] = logits[:3] - 40
    policy, expected = Policy(model, tiny.tokenizer(), torch.bfloat16), logits.log_softmax(0)
    scores = policy([Trajectory(prompt_ids=(8,), response_ids=(0, 1, 2))])
    torch.testing.assert_close(scores.logprobs, expected[:3], atol=0.005, rtol=0)
    for row in PolicySampler(policy).sample(
        [SampleRequest((8,), (seed,)) for seed in range(6)], SamplingParams(1)
    ):
        wanted = expected[row.response_ids].item()
        assert row.sampler_logprobs[0] == pytest.approx(wanted, abs=0.005)


def test_the_model_is_left_as_it_was():
    fast, plain = policies("gpt2")
    fast(tiny.ragged_rows())
    tokens = torch.tensor([[8, 9, 10]])
    assert torch.equal(fast.model(tokens).logits, plain.model(tokens).logits)


@pytest.mark.parametrize(
    ("method", "settings"),
    [(name, {}) for name in ("ppo", "dapo-lora", "klpo", "ilql", "memory")]
    + [("grpo", {"fast_path": False}), ("grpo", {"precision": "bf16"})],
)
def test_activation_checkpointing_runs_layers_again_for_the_same_gradient(
    tmp_path, method, settings
):
    def train(name, **options):
        model, calls = tiny.model(tie_word_embeddings=True), []
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
        run = small_runs.train(method, tmp_path / name, model=model, steps=2, **settings | options)
        return torch.cat(run.watch.gradients), len(calls)

    (kept, once), (again, twice) = train("kept"), train("again", activation_checkpointing=True)
    assert twice > once
    assert tiny.relative_gap(again, kept) < 1e-5


def test_a_row_does_not_depend_on_a_longer_batch_mate():
    """GPT-2 has learned positions, so it shows any shift."""
    short = Trajectory(prompt_ids=(8, 9), response_ids=(10, 11))
    long = Trajectory(prompt_ids=tuple(range(7, 27)), response_ids=(12,))
    for policy in policies("gpt2"):
        alone, beside = policy([short]).logprobs, policy([long, short]).logprobs[1:]
        torch.testing.assert_close(alone, beside, atol=1e-5, rtol=0)


@pytest.mark.parametrize("fast", [True, False])
def test_temperature_and_soft_cap_are_in_the_log_prob(fast):
    def logprob(model, token, temperature):
        policy = Policy(model, tiny.tokenizer(), fast=fast)
        assert isinstance(policy.path, FastPath) == fast
        row = Trajectory(prompt_ids=(0,), response_ids=(token,), temperature=temperature)
        return policy([row]).logprobs.item()

    assert logprob(tiny.fixed_logits_model([2.0, 0.0, -99.0]), 0, 0.5) == pytest.approx(
        -0.01815, abs=1e-5
    )
    capped = tiny.fixed_logits_model([100.0, 0.0, -99.0], "gemma2", final_logit_softcapping=30.0)
    assert logprob(capped, 1, 1.0) == pytest.approx(-29.92, abs=0.005)
