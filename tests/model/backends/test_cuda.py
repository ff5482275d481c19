"""The CUDA back end against the plain path: on a GPU if there is one, else in Triton's interpreter.

The interpreter's bfloat16 matmul is wrong, so without a GPU that precision is only compiled.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from comparing import assert_same, assert_sampler_matches, fast_and_plain, ragged_batches, scored
from hypothesis import given, settings

from afterword.model.backends import choose
from afterword.model.backends.cuda import graphs
from afterword.model.backends.cuda.backend import CudaBackend
from afterword.model.backends.reference.backend import Backend
from afterword.sampling.interface import Request, Sampling
from afterword.sampling.sampler import PolicySampler

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"

pytestmark = pytest.mark.skipif(
    not (HAS_GPU or os.environ.get("TRITON_INTERPRET")), reason="needs a GPU, or `make test-all`"
)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

MODELS = {
    "grouped keys": ("llama", {}),
    "odd sizes": ("qwen3", {"head_dim": 24, "num_attention_heads": 3, "num_key_value_heads": 1}),
    "no rotation": ("gpt2", {"n_head": 2}),
    "window and cap": (
        "gemma2",
        {"sliding_window": 21, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    ),
    "sinks": ("gpt_oss", tiny.HYBRIDS["gpt_oss"]),
}


class CheckedReplays:
    """Stands in for CUDA graphs. A replay fails if a buffer's shape or address has changed."""

    is_possible = True

    def run(self, step):
        cache = step.func.__self__

        def buffers():
            stored = [part for parts in cache.layers.values() for part in parts]
            return [(x.data_ptr(), x.shape) for x in (cache.inputs, cache.table, *stored)]

        def replay():
            assert buffers() == recorded and step.args[0].func.__self__.head is head
            return step()

        recorded, head = buffers(), step.args[0].func.__self__.head  # of the working weights
        return step(), replay


@pytest.fixture(scope="module", autouse=True)
def interpreted():
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU:
            patch.setitem(choose._BACKENDS, "cpu", CudaBackend)
            patch.setattr(graphs, "Graphs", CheckedReplays)
            patch.setattr(CudaBackend, "total_bytes", Backend.total_bytes)
            for name, few in (("_PROGRAMS", 16), ("_SMALLEST_BATCH", 2)):  # each takes its time
                patch.setattr(f"afterword.model.backends.cuda.kv_cache.{name}", few)
        yield


def policies(name, lora=False, dtype=torch.float32):
    kind, options = MODELS[name]
    if not HAS_GPU and name != "window and cap":  # the interpreter is slow
        options = options | {"n_layer" if kind == "gpt2" else "num_hidden_layers": 1}
    pair = fast_and_plain(lambda: tiny.perturbed(kind, **options).to(DEVICE), lora, dtype)
    assert type(pair[0].path.backend).__name__ == "TritonBackend"
    return pair


@pytest.fixture(scope="module")
def llamas():
    return policies("grouped keys")


@pytest.mark.parametrize(("name", "lora"), [*((x, False) for x in MODELS), ("grouped keys", True)])
def test_kernels_equal_the_plain_path(name, lora):
    fast, plain = policies(name, lora)
    rows = tiny.ragged_rows()
    assert_same(fast, plain, rows if HAS_GPU else rows[:-1])
    fast.max_batch_tokens = 20  # so that prefill goes on from cached keys
    assert_sampler_matches(fast, plain, tokens=20 if HAS_GPU else 3)
    assert fast.path.backend.graphs.is_possible or name == "sinks"  # its experts may wait


@settings(max_examples=25 if HAS_GPU else 3)
@given(rows=ragged_batches(longest=35 if HAS_GPU else 18))  # on both sides of a tile
def test_any_ragged_batch(llamas, rows):
    assert_same(*llamas, rows)


def test_a_batch_that_changes_size_decodes_as_its_sequences_would_alone(llamas, monkeypatch):
    """Others join it, the cache grows, the weights' stretch ends, and it thins out."""
    from afterword.model.backends.cuda import kv_cache

    monkeypatch.setattr(kv_cache, "_SMALLEST_BATCH", 2)
    monkeypatch.setattr(kv_cache, "_PROGRAMS", 12)
    early = [(Request((11,), (n,)), Sampling(9 + n)) for n in range(2)]
    late = [(Request((8, 9, 10) * 12, (n,)), Sampling(3 + n)) for n in range(3)]
    sampler, futures = PolicySampler(llamas[0]), []
    with sampler.serving():
        for arrivals in (early, late):
            futures += [sampler.submit(*pair) for pair in arrivals]
            for _ in range(3):
                sampler.wait([], seconds=0)
    with sampler.serving():
        for future in futures:
            sampler.wait([future])
    for future, (request, sampling) in zip(futures, early + late, strict=True):
        ours, (theirs,) = future.result(), PolicySampler(llamas[1]).sample([request], sampling)
        assert ours.response_ids == theirs.response_ids
        assert ours.sampler_logprobs == pytest.approx(theirs.sampler_logprobs, abs=1e-4)


def test_a_wrong_kernel_is_left_to_torch_with_a_message(monkeypatch, caplog):
    from afterword.model.backends.cuda.layers import TritonLayerKernels

    monkeypatch.setattr(TritonLayerKernels, "rotate_backward", lambda self, grad, *_: grad)
    fast, plain = fast_and_plain(lambda: tiny.model().to(DEVICE), False, torch.float32)
    assert type(fast.path.backend) is CudaBackend
    assert "the gradient of the rotation was" in caplog.text
    assert_same(fast, plain, tiny.ragged_rows())
    assert_sampler_matches(fast, plain)


def test_kernels_compile_in_bfloat16_for_ampere_and_hopper():
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    subprocess.run([sys.executable, script], env=environment, check=True)


@needs_gpu
@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_is_close(name):
    fast, plain = policies(name, dtype=torch.bfloat16)
    ours, theirs = (scored(policy, tiny.ragged_rows())[0] for policy in (fast, plain))
    assert 0 < (ours.logprobs - theirs.logprobs).abs().mean() < 0.05
    assert tiny.relative_gap(tiny.flat_gradient(fast), tiny.flat_gradient(plain)) < 0.1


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
                [Request((8, 9), (index,)) for index in range(4)], Sampling(tokens)
            )
        torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in seen)

    assert waits(30) - waits(10) == 20
    assert len(calls) == 2 * 3  # the prompts, a plain step and the recorded one


@needs_gpu
def test_a_hook_still_runs_at_every_token(llamas):
    fast, calls = llamas[0], []
    with fast.model.model.norm.register_forward_hook(lambda *_: calls.append(None)):
        rows = PolicySampler(fast).sample(
            [Request((8, 9), (index,)) for index in range(4)], Sampling(12)
        )
    assert len(calls) == max(len(row.response_ids) for row in rows) > 4


@needs_gpu
def test_a_model_that_waits_for_the_gpu_decodes_without_graphs(caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    fast, plain = fast_and_plain(
        lambda: tiny.model(rope_parameters=rope).cuda(), False, torch.float32
    )
    assert_sampler_matches(fast, plain)
    assert caplog.text.count("without CUDA graphs") == 1
