"""The sampler's interface: requests that come and go while others run."""

from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from afterword import RunError, UsageError
from afterword.model.backends.reference.backend import Backend
from afterword.model.policy import Policy
from afterword.sampling import arrivals as arrivals_module
from afterword.sampling import runner
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler

MODELS = {
    "kernels": ("llama", {"head_dim": 32}),
    "window": ("mistral", {"head_dim": 32, "sliding_window": 6}),
    "torch": ("gpt2", {}),
    "own cache": ("bloom", {}),
    **{kind: (kind, tiny.HYBRIDS[kind]) for kind in ("qwen3_5_text", "lfm2", "gpt_oss")},
}


def new_policy(name="kernels", **settings):
    kind, options = MODELS[name]
    policy = Policy(tiny.perturbed(kind, **options), tiny.tokenizer(), **settings)
    policy.codec.eos_ids = frozenset()
    return policy


@pytest.fixture(scope="module", params=MODELS)
def policies(request):
    return new_policy(request.param), new_policy(request.param, fast=False)


ids = st.lists(st.integers(7, 9), min_size=1, max_size=12).map(tuple)
arrivals = st.tuples(ids, st.integers(1, 3), st.integers(1, 8), st.sampled_from([0, 0.7, 1]))


@settings(max_examples=6)
@given(
    script=st.lists(st.tuples(arrivals, st.integers(0, 4), st.booleans()), min_size=2, max_size=5),
    cached_tokens=st.integers(1, 60),
    pass_tokens=st.integers(1, 20),
)
def test_each_gets_what_the_plain_path_gives_it_alone(policies, script, cached_tokens, pass_tokens):
    policy, plain = policies
    per_token, per_sequence = policy.path.cache_bytes
    policy.kv_cache_bytes = cached_tokens * per_token + 24 * per_sequence
    policy.max_batch_tokens = pass_tokens
    sampler, asked = PolicySampler(policy), {}
    with pytest.MonkeyPatch.context() as patch, sampler.serving():
        patch.setattr(runner, "BLOCK_TOKENS", 4)
        for (prompt, copies, limit, temperature), steps, continues in script:
            if continues and (done := [x.result() for x in asked if x.done()]):
                prompt = done[-1].prompt_ids + done[-1].response_ids + prompt
            for _ in range(copies):
                pair = SampleRequest(prompt, (len(asked),)), SamplingParams(limit, temperature)
                asked[sampler.submit(*pair)] = pair
            for _ in range(steps):
                sampler.wait([], seconds=0)  # one step
        for future in asked:
            sampler.wait([future])
    for future, (request, sampling) in asked.items():
        ours, (theirs,) = future.result(), PolicySampler(plain).sample([request], sampling)
        assert ours.response_ids == theirs.response_ids
        assert ours.sampler_logprobs == pytest.approx(theirs.sampler_logprobs, abs=1e-4)


@pytest.mark.parametrize("name", ["kernels", "torch", "qwen3_5_text", "lfm2", "gpt_oss"])
def test_different_prompts_share_their_passes_and_a_next_turn_is_not_read_again(name):
    policy, passes = new_policy(name), []
    sampler = PolicySampler(policy)
    prompts = [tuple(range(7 + n % 8, 17 + n % 8 + n // 8)) for n in range(32)]
    policy.model.get_input_embeddings().register_forward_hook(lambda *x: passes.append(x[1][0]))
    with sampler.serving():
        first = sampler.sample(
            [SampleRequest(ids, (n,)) for n, ids in enumerate(prompts)], SamplingParams(6)
        )
        assert len(passes) < 10
        passes.clear()
        asked = [SampleRequest((*x.prompt_ids, *x.response_ids, 8, 9), (0,)) for x in first]
        assert {x.prefilled for x in sampler.sample(asked, SamplingParams(1))} == {3}
    assert sum(ids.numel() for ids in passes) == 3 * 32


def test_a_decoding_step_reads_from_the_device_once():
    """Whatever the requests' settings, and also where some of them end."""
    policy, reads = new_policy(), []
    policy.path.backend = Backend(policy.device)  # the CPU's own may read what it likes

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in ("tolist", "item", "numpy", "cpu", "__bool__", "__int__"):
                reads.append(function.__name__)
            return function(*arguments, **options or {})

    sampler = PolicySampler(policy)
    with sampler.serving():
        futures = [
            sampler.submit(SampleRequest((8, n), (n,)), SamplingParams(4 + n, n / 3))
            for n in range(4)
        ]
        sampler.wait([], seconds=0)
        with Counting():
            sampler.wait(futures[-1:])
    assert reads == ["tolist"] * 6


def test_prefill_obeys_max_batch_tokens():
    policy, passes = new_policy(max_batch_tokens=16), []
    policy.model.get_input_embeddings().register_forward_hook(lambda *x: passes.append(x[1][0]))
    PolicySampler(policy).sample(
        [SampleRequest((8, 9, 10) * 30, (n,)) for n in range(4)], SamplingParams(1)
    )
    assert [ids.numel() for ids in passes] == [16] * 5 + [10]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_after_a_change_of_weights_old_requests_go_on_and_new_ones_share_nothing(dtype):
    policy, request = new_policy(dtype=dtype), SampleRequest((8, 9, 10) * 4, (0,))
    sampler = PolicySampler(policy)
    with sampler.serving():
        old = sampler.submit(request, SamplingParams(8))
        for _ in range(3):
            sampler.wait([], seconds=0)
    for weight in policy.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    policy.version = 1
    with sampler.serving():
        (new,) = sampler.sample([request], SamplingParams(8))
    assert old.result().sampler_versions == (0,) * 3 + (1,) * 5 and old.result().version == 0
    assert (new.sampler_versions, new.prefilled) == ((1,) * 8, 12)
    (fresh,) = PolicySampler(policy).sample([request], SamplingParams(8))
    assert new.sampler_logprobs == pytest.approx(fresh.sampler_logprobs, abs=1e-2)


def test_a_refused_or_cancelled_request_leaves_the_others_alone():
    sampler, sampling = PolicySampler(new_policy()), SamplingParams(8)
    (expected,) = sampler.sample([SampleRequest((8, 9), (0,))], sampling)
    with sampler.serving():
        early, late, good = (
            sampler.submit(SampleRequest((8, 9), (0,)), sampling) for _ in range(3)
        )
        long = sampler.submit(SampleRequest((8,) * 250, (0,), "The essay"), sampling)
        assert early.cancel()
        sampler.wait([], seconds=0)
        assert late.cancel()
        sampler.wait([good])
    assert good.result().response_ids == expected.response_ids and sampler._runner is None
    with pytest.raises(UsageError, match=r"The essay has 250 tokens and may add 8.*holds 256"):
        long.result()


def test_other_threads_submit_while_one_samples():
    sampler, requests = (
        PolicySampler(new_policy()),
        [SampleRequest((8, n), (n,)) for n in range(20)],
    )
    expected, all_done = sampler.sample(requests, SamplingParams(5)), Future()

    def ask_all():
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda x: sampler.submit(x, SamplingParams(5)).result(30), requests)
            all_done.set_result(list(answers))

    with sampler.serving(), ThreadPoolExecutor() as pool:
        pool.submit(ask_all)
        sampler.wait([all_done], seconds=30)
    assert [x.response_ids for x in all_done.result(0)] == [x.response_ids for x in expected]


def test_a_failure_leaves_nobody_waiting_and_the_sampler_usable():
    policy = new_policy()
    sampler, weight = PolicySampler(policy), policy.model.model.norm.weight.data
    weight.fill_(torch.nan)
    with pytest.raises(RunError, match="not finite"), sampler.serving():
        futures = [sampler.submit(SampleRequest((8, n), (0,)), SamplingParams(4)) for n in range(3)]
        sampler.wait(futures)
    assert all(future.cancelled() for future in futures)
    weight.fill_(1)
    assert (
        len(sampler.sample([SampleRequest((8, 9), (0,))], SamplingParams(4))[0].response_ids) == 4
    )


def test_a_burst_from_another_thread_is_held_until_it_ends_and_read_in_one_pass(monkeypatch):
    policy, passes, now = new_policy(), [], [0.0]
    policy.model.get_input_embeddings().register_forward_hook(lambda *x: passes.append(x[1][0]))
    monkeypatch.setattr(arrivals_module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    sampler, agents = PolicySampler(policy), [Future() for _ in range(12)]
    sampler._arrivals.note_pass(1)
    monkeypatch.setattr(sampler._arrivals, "note_pass", lambda _: None)

    def prompts_read(pauses):
        """Submit a request before each pause, and count those that each pass reads."""
        passes.clear()
        with ThreadPoolExecutor(1) as thread, sampler.serving():
            for number, pause in enumerate(pauses):
                thread.submit(
                    sampler.submit, SampleRequest((7 + number,), (0,)), SamplingParams(1)
                ).result()
                now[0] += pause
                sampler.wait(agents, seconds=0)
        return [ids.numel() for ids in passes]

    assert prompts_read([1, 1, 2, 2]) == [3, 1]
    assert prompts_read([0] * 12) == [12]  # every agent has called
    assert prompts_read([1] * 8) == [8]  # the first has waited long enough
