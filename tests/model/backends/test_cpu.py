"""The C++ kernels against transformers' own layers, in values and gradients."""

import logging
import shutil
from unittest import mock

import pytest
import tiny
import torch
import torch.nn.functional as F
from comparing import assert_same, assert_sampler_matches, fast_and_plain, ragged_batches, scored
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.llama import modeling_llama

from afterword.model.backends.cpu import library, matmul
from afterword.model.backends.cpu.backend import CpuBackend
from afterword.model.backends.cpu.fused_block import is_fusable
from afterword.model.backends.cpu.layers import CpuLayerKernels
from afterword.model.backends.reference.backend import Backend
from afterword.model.forward.fast import FastPath
from afterword.model.layers import linear
from afterword.model.layers.adapters import Adapter
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler
from afterword.trajectory import Trajectory

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
needs_matmul = pytest.mark.skipif(
    not (shutil.which("c++") and library.HAS_AVX2), reason="needs a C++ compiler and AVX2"
)

ATTENTION = {"attend", "attend_backward", "decode"}
NORM = {"norm", "norm_backward"}
ROTARY = {"rotate_float32", "rotate_backward_float32"}
GATE = {"swiglu_float32", "swiglu_backward_float32"}
ALL = ATTENTION | NORM | ROTARY | GATE
LOW_CAP = {"attn_logit_softcapping": 0.5, "sliding_window": 17, "attn_implementation": "eager"}

# Each model, and the kernels that compute what it does.
MODELS = {
    "grouped keys": ("llama", {"head_dim": 32}, ALL),
    "wide heads": ("llama", {"head_dim": 64, "num_key_value_heads": 4, "mlp_bias": True}, ALL),
    "narrow heads": ("llama", {"head_dim": 8}, ALL - ATTENTION),
    "another activation": ("llama", {"head_dim": 32, "hidden_act": "gelu"}, ALL - GATE),
    "normed queries": ("qwen3", {"head_dim": 32, "num_key_value_heads": 1}, ALL),
    "biased queries": ("qwen2", {"head_dim": 32}, ALL),
    "no rotation": ("gpt2", {"n_embd": 64, "n_head": 2}, ATTENTION),
    "window": ("mistral", {"head_dim": 32, "sliding_window": 6}, ALL - ATTENTION | {"decode"}),
    "window out of reach": ("mistral", {"head_dim": 32, "sliding_window": 200}, ALL),
    "window reached in sampling": ("mistral", {"head_dim": 32, "sliding_window": 25}, ALL),
    "cap": ("gemma2", {"head_dim": 32, "attn_implementation": "eager"}, ROTARY | {"decode"}),
    "low cap": ("gemma2", {"head_dim": 32, **LOW_CAP}, ROTARY | {"decode"}),
    "sinks": ("gpt_oss", {"head_dim": 32, **tiny.HYBRIDS["gpt_oss"]}, {"decode"}),
    "convolution": ("lfm2", {"head_dim": 32, **tiny.HYBRIDS["lfm2"]}, ATTENTION | NORM | ROTARY),
    "interleaved rotation": ("cohere", {"head_dim": 32}, ATTENTION | GATE),
}


def policies(name, lora=False, dtype=torch.float32):
    kind, options, _ = MODELS[name]
    pair = fast_and_plain(lambda: tiny.perturbed(kind, **options), lora, dtype)
    assert isinstance(pair[0].path, FastPath)
    return pair


@pytest.fixture
def kernels_used(monkeypatch):
    """Gives the names of the kernels that were called since it was last asked."""
    seen, run = set(), library.KernelCall.__call__

    def watched(call):
        seen.update(part.name for part in call.parts or [call])
        run(call)

    monkeypatch.setattr(library.KernelCall, "__call__", watched)

    def names():
        found = set(seen)
        seen.clear()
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
    unreached = {"attend_backward"} if name == "window reached in sampling" else set()
    assert kernels_used() - {"matmul", "softmax_sums"} == MODELS[name][2] - unreached


@pytest.fixture(scope="module")
def llamas():
    return policies("grouped keys")


@needs_compiler
@given(rows=ragged_batches(longest=70))  # on both sides of a tile of 32 queries
def test_any_ragged_batch(llamas, rows):
    assert_same(*llamas, rows)


@needs_matmul
@given(
    rows=st.integers(1, 70),
    columns=st.integers(1, 70),
    depth=st.sampled_from([32, 96, 768, 800, 1568]),  # on both sides of a block of 768 lanes
    has_bias=st.booleans(),
    add=st.booleans(),
    rank=st.sampled_from([0, 1, 6, 16]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_the_matmul_of_a_few_rows(rows, columns, depth, has_bias, add, rank, dtype):
    torch.manual_seed(0)
    inputs, weight = torch.randn(rows, depth), (torch.randn(columns, depth) / depth**0.5).to(dtype)
    bias, outputs = torch.randn(columns) if has_bias else None, torch.randn(rows, columns)
    adapter = Adapter(torch.randn(rank, depth) / depth**0.5, torch.randn(rank, columns))
    expected = F.linear(inputs.to(dtype).float(), weight.float(), bias) + add * outputs
    expected += inputs @ adapter.down.T @ adapter.up
    matmul.matmul_call(inputs, weight, bias, outputs, add, adapter if rank else None)()
    torch.testing.assert_close(outputs, expected, atol=4e-5, rtol=0)


@needs_compiler
@given(rows=st.integers(1, 5), width=st.integers(1, 900), scale=st.sampled_from([0.1, 3, 100]))
def test_the_softmaxs_sums(rows, width, scale):
    logits = scale * torch.randn(rows, width, generator=torch.Generator().manual_seed(width))
    logits[:, 1::3] = -torch.inf
    ours, theirs = (kind(logits.device).softmax_sums(logits, 256) for kind in (CpuBackend, Backend))
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-5)


@needs_matmul
def test_a_hook_on_a_fused_block_may_keep_its_output():
    fast, kept = policies("grouped keys")[0], []
    fast.model.model.layers[1].register_forward_hook(lambda _, x, y: kept.append((x[0], y)))
    PolicySampler(fast).sample([SampleRequest((8, 9, 10), (0,))], SamplingParams(3, temperature=0))
    assert len({x.sum().item() for pair in kept for x in pair}) == 2 * len(kept) == 6


@needs_matmul
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("has_amx", [False, True])
def test_bfloat16_decodes_in_fused_blocks(lora, has_amx, monkeypatch, kernels_used):
    monkeypatch.setattr(matmul, "_HAS_AMX", has_amx)
    fast, plain = policies("wide heads", lora, torch.bfloat16)
    kernels_used()
    rows = PolicySampler(fast).sample(
        [SampleRequest((8, 9) * 20, (n,)) for n in range(8)], SamplingParams(9)
    )
    used = kernels_used()
    assert "swiglu_float32" in used and ("matmul" in used) != has_amx
    reported = torch.tensor([x for row in rows for x in row.sampler_logprobs])
    assert 0 < (reported - plain(rows).logprobs).abs().mean() < 0.05


@needs_matmul
def test_the_bfloat16_instruction_compiles_even_where_it_cannot_run():
    flags = f"{library._FLAGS} {library._TARGETS['AVX512']} -DHAS_BFLOAT16"
    assert library.build.load("bfloat16", ["decoding_matmul"], flags.split())


@needs_matmul
@pytest.mark.parametrize(
    ("name", "lora", "fuses"),
    [
        *((name, False, True) for name in ("wide heads", "normed queries", "biased queries")),
        ("window out of reach", False, True),
        ("window", False, True),
        ("narrow heads", False, False),
        ("another activation", False, False),
        ("biased queries", True, True),
    ],
)
def test_known_blocks_decode_without_their_own_python(name, lora, fuses, monkeypatch):
    fast, _ = policies(name, lora)
    kind = type(fast.network.model.layers[0].self_attn)
    monkeypatch.setattr(
        kind, "forward", mock.create_autospec(kind.forward, side_effect=kind.forward)
    )
    (row,) = PolicySampler(fast).sample(
        [SampleRequest((8, 9, 10, 11, 12, 13, 14), (0,))], SamplingParams(4)
    )
    assert len(row.response_ids) > 1
    assert kind.forward.call_count == 2 * (1 if fuses else len(row.response_ids))


@needs_matmul
def test_a_hook_inside_a_block_still_acts_in_decoding():
    fast, plain = policies("grouped keys")
    for policy in (fast, plain):
        policy.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *call: call[-1] * 2)
    assert list(map(is_fusable, fast.model.model.layers)) == [False, True]
    assert_sampler_matches(fast, plain)


@needs_compiler
@pytest.mark.parametrize("lora", [False, True])
def test_large_groups_decode_as_their_rows_would_alone(lora, monkeypatch):
    """They part until they are too many for the kernels' matmul, and thin out."""
    monkeypatch.setattr(matmul, "KERNEL_TOKENS", 24)
    llamas = policies("grouped keys", lora)
    prompts = [(8, 9, 10) * 5] * 32 + [(11,)] * 2 + [(8, 9, 10) * 5]
    requests = [SampleRequest(ids, (index,)) for index, ids in enumerate(prompts)]
    together, alone = (
        PolicySampler(policy).sample(requests, SamplingParams(24, stop=("a",))) for policy in llamas
    )
    parted = {row.response_ids[:2] for row in together if len(row.response_ids) > 2}
    assert len(parted) > matmul.KERNEL_TOKENS
    assert 8 < sum(len(row.response_ids) > 20 for row in together) < matmul.KERNEL_TOKENS
    for ours, theirs in zip(together, alone, strict=True):
        assert ours.response_ids == theirs.response_ids
        assert ours.sampler_logprobs == pytest.approx(theirs.sampler_logprobs, abs=1e-4)


@needs_compiler
def test_what_is_cheap_to_make_again_is_not_kept(llamas, monkeypatch):
    def kept():
        tensors = {}

        def keep(tensor):
            tensors[tensor.data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            llamas[0]([Trajectory(prompt_ids=(8, 9, 10), response_ids=(11, 12, 13))])
        return sum(tensor.numel() for tensor in tensors.values())

    recomputing = kept()
    monkeypatch.setattr(linear, "recompute_of", lambda _: None)
    layers, tokens, two_norms_and_a_gate = 2, 5, 2 * 32 + 48
    assert kept() - recomputing == layers * tokens * two_norms_and_a_gate


@pytest.mark.parametrize("frozen", ["base_layer", "lora_A", "lora_B"])
def test_adapters_train_without_pefts_forward_whichever_part_is_frozen(frozen, monkeypatch):
    fast, plain = policies("wide heads", lora=True)
    for policy in (fast, plain):
        for name, weight in policy.named_parameters():
            weight.requires_grad_("_proj" in name and frozen not in name)
    assert_same(fast, plain, tiny.ragged_rows())
    monkeypatch.delattr(type(fast.network.model.layers[0].mlp.up_proj), "forward")
    scored(fast, tiny.ragged_rows())  # which would fail if it were called


@needs_compiler
def test_a_tensor_changed_in_place_is_not_made_again():
    fast, plain = policies("grouped keys")
    for policy in (fast, plain):
        norm = policy.model.model.layers[0].input_layernorm
        norm.register_forward_hook(lambda *call: call[-1].mul_(2))
    assert_same(fast, plain, tiny.ragged_rows())


@needs_compiler
@pytest.mark.parametrize("lora", [False, True])
def test_bfloat16_is_close(lora, kernels_used):
    fast, plain = policies("grouped keys", lora, torch.bfloat16)
    ours, theirs = (scored(policy, tiny.ragged_rows())[0] for policy in (fast, plain))
    assert {"swiglu_backward_bfloat16", "rotate_backward_bfloat16"} <= kernels_used()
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
def test_the_rotation_kernel_serves_one_model_and_leaves_its_file_as_it_was(llamas, monkeypatch):
    rotated, rotate = [], CpuLayerKernels.rotate
    monkeypatch.setattr(CpuLayerKernels, "rotate", lambda *x: rotated.append(1) or rotate(*x))
    original = modeling_llama.apply_rotary_pos_emb
    with pytest.raises(KeyError), llamas[0].fixed_weights():
        assert modeling_llama.apply_rotary_pos_emb is original
        tiny.model()(torch.tensor([[3, 4]]))
        assert not rotated
        llamas[0](tiny.ragged_rows())
        assert rotated
        raise KeyError
    assert modeling_llama.apply_rotary_pos_emb is original
    assert not any("forward" in vars(module) for module in llamas[0].modules())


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
