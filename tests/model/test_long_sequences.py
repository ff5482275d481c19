"""LongRoPE's two sides, and attention whose memory is linear in the tokens."""

import pytest
import tiny
import torch
from comparing import assert_same, assert_sampler_matches, fast_and_plain, ragged_batches
from hypothesis import given, settings
from torch.utils._python_dispatch import TorchDispatchMode

from afterword.model.backends import choose
from afterword.model.backends.reference import attention
from afterword.model.backends.reference.backend import Backend
from afterword.model.forward.fast import FastPath
from afterword.model.policy import Policy
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler
from afterword.trajectory import Trajectory

LIMIT = 16
CAPPED = {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"}
MASKED = {
    "gemma2": CAPPED | {"sliding_window": 21},
    "mistral": {"sliding_window": 21},
    "gpt_oss": tiny.HYBRIDS["gpt_oss"],
}


def phi3(width=8):
    factors = {"short_factor": [1.0] * (width // 2), "long_factor": [4.0] * (width // 2)}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    sizes = {"hidden_size": 4 * width, "head_dim": width}
    return tiny.model("phi3", rope_parameters=rope, original_max_position_embeddings=LIMIT, **sizes)


@pytest.fixture(scope="module")
def phis():
    pair = fast_and_plain(phi3, False, torch.float32)
    assert isinstance(pair[0].path, FastPath)
    return pair


@torch.no_grad()
def from_contexts_alone(model, rows):
    """Each action's log-prob, by one forward pass of the model's own on just its context."""
    found = []
    for row in rows:
        for offset in row.rows[0].action_offsets:
            logits = model(torch.tensor([row.prompt_ids + row.response_ids[:offset]])).logits
            found.append((logits[0, -1] / row.temperature).log_softmax(0)[row.response_ids[offset]])
    return torch.stack(found)


@settings(max_examples=8)
@given(rows=ragged_batches(longest=9))
def test_longrope_scores_a_token_by_its_context_alone(phis, rows):
    rows = [*rows, Trajectory(prompt_ids=(8,) * (LIMIT + 1), response_ids=(9,))]
    assert_same(*phis, rows)
    expected = from_contexts_alone(phis[1].model, rows)
    torch.testing.assert_close(phis[0](rows).logprobs, expected, atol=1e-4, rtol=0)


def test_longrope_keeps_the_holes_in_a_row_that_crosses_the_limit(phis):
    rows = tiny.ragged_rows()[:3]
    expected = from_contexts_alone(phis[1].model, rows)
    torch.testing.assert_close(phis[0](rows).logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_batch_tokens": 7},
        {"kv_cache_bytes": 7e5},  # so that sequences go back to wait
        {"fast": False},
    ],
)
def test_longrope_samples_a_token_by_its_context_alone(options):
    policy = Policy(phi3(width=32), tiny.tokenizer(), **options)
    policy.codec.eos_ids = frozenset()
    prompts = [tuple(range(7, 7 + length)) for length in (20, 20, 3, 15, 16, 16, 17)]
    requests = [SampleRequest(prompt, (index,)) for index, prompt in enumerate(prompts)]
    rows = PolicySampler(policy).sample(requests, SamplingParams(16))
    sampled = torch.tensor([x for row in rows for x in row.sampler_logprobs])
    torch.testing.assert_close(sampled, from_contexts_alone(policy.model, rows), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", MASKED)
def test_tiles_of_queries_change_nothing(kind, monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES", 150)
    fast, plain = fast_and_plain(lambda: tiny.perturbed(kind, **MASKED[kind]), False, torch.float32)
    assert isinstance(fast.path, FastPath)
    assert_same(fast, plain, tiny.ragged_rows()[:-1])
    assert_sampler_matches(fast, plain, tokens=2)


class Largest(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.numbers = max(self.numbers, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("kind", ["gemma2", "mistral"])
def test_memory_is_linear_in_the_prompts_length(kind, monkeypatch):
    monkeypatch.setitem(choose._BACKENDS, "cpu", Backend)
    monkeypatch.setattr(attention, "MOST_SCORES", 2**14)
    model = tiny.model(kind, **MASKED[kind], max_position_embeddings=1024)
    policy = Policy(model, tiny.tokenizer())

    def largest_and_saved(length):
        saved = []

        def pack(tensor):
            saved.append(tensor.numel())
            return tensor

        with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            requests = [SampleRequest((8,) * length, (index,)) for index in range(2)]
            policy(
                PolicySampler(policy).sample(requests, SamplingParams(3))
            ).logprobs.sum().backward()
        return largest.numbers, sum(saved)

    for short, long in zip(largest_and_saved(400), largest_and_saved(800), strict=True):
        assert long < 2.1 * short
