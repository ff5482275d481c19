"""The CUDA back end against the plain path: on a GPU if there is one, else in Triton's interpreter.

There bfloat16 is emulated, by interpreted_bfloat16.py.
"""

import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import tiny
import torch
from comparing import assert_same, assert_sampler_matches, fast_and_plain, ragged_batches, scored
from cuda_or_stand_in import DEVICE, HAS_GPU, cuda_back_end, needs_gpu, needs_stand_in, needs_triton
from hypothesis import given, settings
from on_device import sampler_gap

from afterword.model.backends.cuda import graphs
from afterword.model.backends.cuda.backend import CudaBackend
from afterword.model.policy import Policy
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler

pytestmark = needs_triton

MODELS = {
    "grouped keys": ("llama", {}),
    "odd sizes": ("qwen3", {"head_dim": 24, "num_attention_heads": 3, "num_key_value_heads": 1}),
    "no rotation": ("gpt2", {"n_head": 2}),
    "window and cap": (
        "gemma2",
        {"sliding_window": 21, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    ),
    "narrower values": (
        "deepseek_v3",
        {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 4}
        | {"kv_lora_rank": 16, "q_lora_rank": 16},
    ),
    "sinks": ("gpt_oss", tiny.HYBRIDS["gpt_oss"]),
}


@pytest.fixture(scope="module", autouse=True)
def recorder():
    """With no GPU, put the CUDA back end on the CPU. Yields what then stands in for its graphs."""
    with cuda_back_end() as stand_in:
        yield stand_in


def policies(name, lora=False, dtype=torch.float32, failed=frozenset()):
    kind, options = MODELS[name]
    if not HAS_GPU and name != "window and cap":  # the interpreter is slow
        options = options | {"n_layer" if kind == "gpt2" else "num_hidden_layers": 1}
    pair = fast_and_plain(lambda: tiny.perturbed(kind, **options).to(DEVICE), lora, dtype)
    assert pair[0].path.backend.failed == failed
    return pair


@pytest.fixture(scope="module")
def llamas():
    return policies("grouped keys")


@pytest.mark.parametrize(("name", "lora"), [*((x, False) for x in MODELS), ("grouped keys", True)])
def test_kernels_equal_the_plain_path(name, lora):
    fast, plain = policies(name, lora)
    rows = tiny.ragged_rows()
    assert_same(fast, plain, rows if HAS_GPU else rows[:-1])
    assert fast.path.may_keep_for_sampling
    fast.max_batch_tokens = 20  # so that prefill goes on from cached keys
    assert_sampler_matches(fast, plain, tokens=20 if HAS_GPU else 3)
    assert fast.path.backend.graphs.is_possible or name == "sinks"  # its experts may wait


@settings(max_examples=25 if HAS_GPU else 3)
@given(rows=ragged_batches(longest=35 if HAS_GPU else 18))  # on both sides of a tile
def test_any_ragged_batch(llamas, rows):
    assert_same(*llamas, rows)


def test_a_group_that_branches_samples_and_trains_as_its_rows_would_alone(llamas):
    requests = [SampleRequest((8, 9, 10) * 5, (n,)) for n in range(5)]
    sampling = SamplingParams(5, top_k=2)
    ours, theirs = (PolicySampler(policy).sample(requests, sampling) for policy in llamas)
    for row, expected in zip(ours, theirs, strict=True):
        assert row.response_ids == expected.response_ids
        assert row.sampler_logprobs == pytest.approx(expected.sampler_logprobs, abs=1e-4)
    prefixes = [len({row.response_ids[:length] for row in ours}) for length in (1, 4)]
    assert prefixes[0] < prefixes[1]
    assert_same(*llamas, ours)


def test_a_batch_that_changes_size_decodes_as_its_sequences_would_alone(
    llamas, monkeypatch, request
):
    """Others join it, the cache grows, the weights' stretch ends, and it thins out."""
    from afterword.model.backends.cuda import kv_cache

    monkeypatch.setattr(kv_cache, "_SMALLEST_BATCH", 2)
    monkeypatch.setattr(kv_cache, "_PROGRAMS", 12)
    forget = llamas[0].path.backend.forget_sampling  # other tests' graphs have other sizes
    forget()
    request.addfinalizer(forget)
    early = [(SampleRequest((11,), (n,)), SamplingParams(9 + n)) for n in range(2)]
    late = [(SampleRequest((8, 9, 10) * 12, (n,)), SamplingParams(3 + n)) for n in range(3)]
    sampler, futures = PolicySampler(llamas[0]), []
    with sampler.serving():
        for arrivals in (early, late):
            futures += [sampler.submit(*pair) for pair in arrivals]
            for _ in range(3):
                sampler.wait([], seconds=0)
    with sampler.serving():
        for future in futures:
            sampler.wait([future])
    for future, (asked, sampling) in zip(futures, early + late, strict=True):
        ours, (theirs,) = future.result(), PolicySampler(llamas[1]).sample([asked], sampling)
        assert ours.response_ids == theirs.response_ids
        assert ours.sampler_logprobs == pytest.approx(theirs.sampler_logprobs, abs=1e-4)


FAULTS = {
    "training attention": ("attention.TritonPackedAttention._plan_visits", None),
    "sampling attention": ("kv_cache._Prefill._plan", None),
    "norm": ("layers.TritonLayerKernels.norm", lambda self, inputs, *_: inputs),
    "rotation": ("layers.TritonLayerKernels.rotate_backward", lambda self, grad, *_: grad),
    "SwiGLU": ("layers.TritonLayerKernels.swiglu", lambda self, gate, up: gate * torch.nan),
    "adapters": ("probe.add_adapters", lambda products, up, _: products[..., : up.shape[1]]),
    "the draw": ("probe.softmax_sums", None),
}


@pytest.mark.parametrize("kernels", [["rotation"], list(FAULTS)])
def test_a_wrong_kernel_is_left_to_torch_with_a_message(monkeypatch, caplog, kernels):
    for target, fault in map(FAULTS.get, kernels):
        monkeypatch.setattr(f"afterword.model.backends.cuda.{target}", fault)
    fast, plain = policies("odd sizes", failed=set(kernels))
    for kernel, message in zip(kernels, caplog.messages, strict=True):
        reason = "it was" if FAULTS[kernel][1] else "TypeError"
        assert f"kernel for {kernel} cannot be used here ({reason}" in message
    assert_same(fast, plain, tiny.ragged_rows()[:3])


def test_without_triton_torch_does_all_the_work(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "afterword.model.backends.cuda.triton_backend", None)
    fast, plain = fast_and_plain(lambda: tiny.model().to(DEVICE), False, torch.float32)
    assert type(fast.path.backend) is CudaBackend and "Triton cannot be used" in caplog.text
    assert_sampler_matches(fast, plain)


@needs_stand_in
@pytest.mark.parametrize("change", ["address", "shape", "number"])
def test_the_stand_in_fails_a_replay_whose_launches_have_changed(recorder, change):
    from afterword.model.backends.cuda.layers import TritonLayerKernels

    held = {"address": torch.ones(4, 16), "shape": 2, "number": 1e-6}
    norm, weight = TritonLayerKernels(torch.float32).norm, torch.ones(16)
    replay = recorder.record(lambda: norm(held["address"][: held["shape"]], weight, held["number"]))
    held["address"].neg_()
    assert (replay() < 0).all()
    held[change] = held[change] * 2
    with pytest.raises(AssertionError, match="has changed"):
        replay()


@needs_stand_in
@pytest.mark.parametrize("reason", ["recording one failed", "a replay differed"])
def test_a_graph_that_fails_is_given_up_with_a_message(recorder, monkeypatch, caplog, reason):
    def record(step):
        if "recording" in reason:
            raise RuntimeError("operation not permitted when stream is capturing")
        return lambda: -step()

    monkeypatch.setattr(recorder, "record", record)
    result, replay = (own := graphs.Graphs()).run(lambda: torch.ones(2))
    assert result.tolist() == [1, 1] and replay is None and not own.is_possible
    assert reason in caplog.text


@needs_stand_in
def test_recording_is_tried_again_with_the_allocators_cache_emptied(recorder, monkeypatch):
    emptied, record = [], recorder.record

    def record_if_emptied(step):
        if not emptied:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return record(step)

    monkeypatch.setattr(recorder, "record", record_if_emptied)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    _, replay = graphs.Graphs().run(lambda: torch.ones(2))
    assert replay().tolist() == [1, 1]


def test_a_wait_in_another_thread_is_not_the_models():
    ones = torch.ones(2, device=DEVICE)
    as_torch_would = ["called a synchronizing CUDA operation"]
    tool = threading.Thread(target=warnings.warn, args=as_torch_would)

    def step():
        if tool.ident is None:
            tool.start()
            tool.join()
        return ones + 1

    assert graphs.Graphs().run(step)[1] is not None


def test_the_kernels_are_probed_at_each_layers_own_sizes(monkeypatch):
    from afterword.model.backends.cuda import probe

    probed = []
    monkeypatch.setattr(probe, "largest_gap", lambda _, __, shapes, ___: probed.append(shapes) or 1)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
    small = {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 8}
    model = tiny.model("gemma4_text", global_head_dim=16, **layers, **small)
    Policy(model.to(DEVICE), tiny.tokenizer())
    assert set(probed) == {probe.Shapes(4, 2, 8, 8, window=9), probe.Shapes(4, 2, 16, 16)}


def test_kernels_compile_in_bfloat16_for_ampere_and_hopper():
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    subprocess.run([sys.executable, script], env=environment, check=True)


@pytest.mark.parametrize("name", MODELS if HAS_GPU else ["odd sizes"])
def test_bfloat16_is_close(name):
    fast, plain = policies(name, dtype=torch.bfloat16)
    ours, theirs = (scored(policy, tiny.ragged_rows())[0] for policy in (fast, plain))
    assert 0 < (ours.logprobs - theirs.logprobs).abs().mean() < 0.05
    assert tiny.relative_gap(tiny.flat_gradient(fast), tiny.flat_gradient(plain)) < 0.1


def test_large_biases_leave_the_sampler_close_to_the_trainer():
    policy = Policy(tiny.with_large_biases().to(DEVICE), tiny.tokenizer(), torch.bfloat16)
    assert not policy.path.backend.failed
    assert sampler_gap(policy, tokens=24 if HAS_GPU else 6) < 0.02


@needs_gpu
def test_tf32_does_not_fail_the_probe_and_stays_on(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    policies("grouped keys")
    assert torch.backends.cuda.matmul.allow_tf32


@needs_gpu
def test_decoding_replays_a_graph_and_waits_once_a_token(llamas, monkeypatch):
    fast, calls = llamas[0], []
    kind = type(fast.model)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *a, **k: calls.append(None) or forward(*a, **k))
    monkeypatch.setattr(fast.codec, "eos_ids", frozenset())

    def waits(tokens):
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchronizing") as seen:
            PolicySampler(fast).sample(
                [SampleRequest((8, 9), (index,)) for index in range(4)], SamplingParams(tokens)
            )
        torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in seen)

    waits(10)  # which records the graph, if no other test has
    calls.clear()
    assert waits(30) - waits(10) == 20
    assert len(calls) == 2 * 2  # the prompts, and the first step on new weights


@needs_gpu
def test_a_hook_still_runs_at_every_token(llamas):
    fast, calls = llamas[0], []
    with fast.model.model.norm.register_forward_hook(lambda *_: calls.append(None)):
        rows = PolicySampler(fast).sample(
            [SampleRequest((8, 9), (index,)) for index in range(4)], SamplingParams(12)
        )
    assert len(calls) == max(len(row.response_ids) for row in rows) > 4


def test_a_model_that_waits_for_the_gpu_decodes_without_graphs(caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    fast, plain = fast_and_plain(
        lambda: tiny.model(rope_parameters=rope, num_hidden_layers=1).to(DEVICE),
        False,
        torch.float32,
    )
    assert_sampler_matches(fast, plain, tokens=2)
    assert caplog.text.count("without CUDA graphs") == 1
