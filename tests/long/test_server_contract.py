"""What a server does, and that the client is right on top of that.

These run against the stand-in or, with AFTERWORD_TEST_VLLM, against vLLM: see tests/servers.py.
"""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest
import servers
import tiny
import torch
from scipy.stats import chisquare
from servers import LONG, SHORT, call, client, gaps, refusal, running, until, update

from afterword.errors import UsageError
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.remote.vllm import GENERATE, VLLMClient
from afterword.sampling.top_tokens import TopTokens

CLOSE = 2e-4
MANY = 200 if servers.COMMAND else 40  # tokens, of a request that is to be caught running
NAMES = (f"adapter-{n}" for n in count())
unused_route = pytest.mark.skipif(not servers.COMMAND, reason="the stand-in has only what we use")
both_ways = pytest.mark.parametrize("lora_rank", [0, 4], ids=["full", "lora"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two models' folders. Servers start with the first."""
    return [servers.saved(tmp_path_factory.mktemp("served"), seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def started(folders):
    """Return a server with these flags, as good as new. One runs at a time, and is used again."""
    made = {}

    def start(flags):
        server = made.setdefault(tuple(flags), servers.server(folders[0], flags))
        if server.is_up:
            call(server, "/pause")
            reload(server, folders[0])
            call(server, "/update_weight_version", {"new_version": "default"})
            call(server, "/resume")
        else:
            for each in made.values():
                each.stop()
            server.start()
            assert call(server, "/weight_info").json() == {"weight_version": "default"}
        return server

    yield start
    for server in made.values():
        server.stop()


@pytest.fixture
def server(started):
    return started(servers.FLAGS)


@pytest.fixture
def raw_server(started):
    return started(servers.RAW_FLAGS)


def reload(server, folder):
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    return call(server, "/collective_rpc", body)


def generate(server, prompt=SHORT, model=None, **given):
    parameters = {"max_tokens": 6, "seed": 0, "logprobs": 0, "ignore_eos": True} | given
    body = {"token_ids": prompt, "sampling_params": parameters, "model": model}
    return call(server, GENERATE, body)


def choice(server, prompt=SHORT, **given):
    return generate(server, prompt, **given).json()["choices"][0]


def errors(network, prompt, choice, temperature=1.0):
    ids = choice["token_ids"]
    theirs = torch.tensor([x["logprob"] for x in choice["logprobs"]["content"]])
    ours = servers.logprobs(network, prompt, ids, temperature)[range(len(ids)), ids]
    return (ours - theirs).abs()


@contextmanager
def caught_running(server):
    """Yield the future of a long request's choice, while that is being sampled."""
    with ThreadPoolExecutor(1) as pool, server.slowly():
        future = pool.submit(choice, server, max_tokens=MANY)
        until(lambda: running(server))
        yield future


def load_adapter(server, folder, seed=0, name=None):
    """Save an adapter with peft, as a run does, and load it. Returns its name and its model."""
    policy, name = servers.policy(lora_rank=4), name or next(NAMES)
    policy.version = seed
    update(policy, 0.1)
    policy.model.save_pretrained(folder)
    body = {"lora_name": name, "lora_path": str(folder)}
    assert call(server, "/v1/load_lora_adapter", body).status_code == 200
    return name, policy.model


def endless(lora_rank):
    """A policy whose completions end only at their limit."""
    policy = servers.policy(lora_rank=lora_rank)
    policy.codec.eos_ids = frozenset()
    return policy


# What the server does.


def test_processed_logprobs_have_the_temperature_and_the_truncation(server):
    assert errors(servers.model(), SHORT, choice(server, temperature=0.7), 0.7).max() < CLOSE
    (entry,) = choice(server, max_tokens=1, top_k=2, logprobs=4)["logprobs"]["content"]
    assert sorted(x["logprob"] == -9999 for x in entry["top_logprobs"]) == [0, 0, 1, 1]


def test_top_logprobs_include_the_drawn_token_and_stop_at_20(server):
    entries = choice(server, max_tokens=20, logprobs=3)["logprobs"]["content"]
    assert {len(x["top_logprobs"]) for x in entries} == {3, 4}
    assert all(x["token_id"] in [y["token_id"] for y in x["top_logprobs"]] for x in entries)
    assert [generate(server, logprobs=n).status_code for n in (20, 21)] == [200, 400]


def test_choices_of_neighbouring_seeds_overlap(server):
    first, second = (generate(server, n=2, seed=seed).json()["choices"] for seed in (5, 6))
    assert first[0]["token_ids"] != first[1]["token_ids"] == second[0]["token_ids"]


def test_an_aborted_request_answers_200_and_new_ones_503(server):
    with caught_running(server) as future:
        call(server, "/pause")
    assert future.result()["finish_reason"] == "abort"
    assert 0 < len(future.result()["token_ids"]) < MANY
    assert generate(server).status_code == 503


def test_a_reload_leaves_the_version_and_a_stale_prefix_cache(server, folders):
    choice(server, LONG)
    assert reload(server, folders[1]).status_code == 200
    stale = choice(server, LONG)
    assert errors(servers.model(1), LONG, stale).max() > 0.1
    assert stale["weight_versions"] == [{"version": "default", "start": 0, "end": 6}]
    assert call(server, "/reset_prefix_cache").json()["success"]
    assert errors(servers.model(1), LONG, choice(server, LONG)).max() < CLOSE


@pytest.mark.parametrize("clears", ["true", "false"])
def test_a_kept_request_is_right_only_if_the_pause_cleared_the_cache(server, folders, clears):
    with caught_running(server) as future:
        call(server, f"/pause?mode=keep&clear_cache={clears}")
        reload(server, folders[1])
        reset = call(server, "/reset_prefix_cache")
        call(server, "/update_weight_version", {"new_version": "next"})
        call(server, "/resume")
    assert (reset.status_code, reset.json()["success"]) == (200, clears == "true")
    before, after = future.result()["weight_versions"]
    assert (before["version"], after["version"], after["end"]) == ("default", "next", MANY)
    assert errors(servers.model(0), SHORT, future.result())[: before["end"]].max() < CLOSE
    later = errors(servers.model(1), SHORT, future.result())[after["start"] :].max()
    assert later < CLOSE if clears == "true" else later > 0.1


def test_an_adapter_loads_as_it_is_saved_and_a_missing_one_is_404(server, tmp_path):
    name, network = load_adapter(server, tmp_path)
    assert errors(network, SHORT, choice(server, model=name)).max() < CLOSE
    assert errors(network, SHORT, choice(server)).max() > 0.1
    missing = {"lora_name": "missing", "lora_path": str(tmp_path / "missing")}
    assert call(server, "/v1/load_lora_adapter", missing).status_code == 404
    assert generate(server, model="missing").status_code == 404


def test_an_adapter_with_an_old_name_and_path_gets_stale_blocks(server, tmp_path):
    name, _ = load_adapter(server, tmp_path)
    choice(server, LONG, model=name)
    call(server, "/v1/unload_lora_adapter", {"lora_name": name})
    _, network = load_adapter(server, tmp_path, 1, name)
    assert errors(network, LONG, choice(server, LONG, model=name)).max() > 0.01
    name, network = load_adapter(server, tmp_path, 1)
    assert errors(network, LONG, choice(server, LONG, model=name)).max() < CLOSE


@unused_route
def test_prompt_logprobs_ignore_the_temperature(server):
    reply = generate(server, temperature=0.5, prompt_logprobs=0).json()["prompt_logprobs"]
    theirs = [
        entry[str(token)]["logprob"] for entry, token in zip(reply[1:], SHORT[1:], strict=True)
    ]
    ours = servers.logprobs(servers.model(), SHORT[:1], SHORT[1:])[[0, 1], SHORT[1:]]
    assert theirs == pytest.approx(ours.tolist(), abs=CLOSE)


@unused_route
def test_openai_completions_have_no_versions(server):
    body = {"prompt": SHORT, "max_tokens": 2, "return_token_ids": True}
    (reply,) = call(server, "/v1/completions", body).json()["choices"]
    assert reply["token_ids"] and reply["weight_versions"] is None


# What the client makes of it.


@both_ways
def test_samples_have_the_logprobs_and_version_of_each_new_policy(server, tmp_path, lora_rank):
    policy = servers.policy(lora_rank=lora_rank)
    requests = [SampleRequest(ids, (n,)) for n, ids in enumerate([SHORT, LONG] * 2)]
    with client(policy, [server], tmp_path / "weights", 0.7) as sampler:
        for version in range(5):
            for sample in sampler.sample(requests, SamplingParams(4, 0.7, recorder=TopTokens(3))):
                assert gaps(policy.model, sample).max() < CLOSE
                assert sample.sampler_versions == (version,) * len(sample.response_ids)
                ids = sample.prompt_ids, sample.response_ids
                top = servers.logprobs(policy.model, *ids, 0.7, tiny.VOCABULARY).topk(3)
                assert torch.equal(sample.record.tensors["ids"], top.indices)
                assert (sample.record.tensors["logprobs"] - top.values).abs().max() < CLOSE
            update(policy)
        assert len(list((tmp_path / "weights").iterdir())) == (3 if lora_rank else 2)
    assert not (tmp_path / "weights").exists()
    assert not any("afterword" in x["id"] for x in call(server, "/v1/models").json()["data"])


def test_draws_follow_their_logprobs_and_only_their_own_seed(server, tmp_path):
    policy = servers.policy()
    with client(policy, [server], tmp_path) as sampler:
        requests = [SampleRequest(SHORT, (0, n)) for n in range(150)]
        drawn = [x.response_ids[0] for x in sampler.sample(requests, SamplingParams(1, 1.5))]
        again = [x.response_ids[0] for x in sampler.sample(requests[9::-1], SamplingParams(1, 1.5))]
    assert again == drawn[9::-1]
    assert max(drawn) < tiny.VOCABULARY  # the head has more rows
    shares = servers.logprobs(policy.model, SHORT, (0,), 1.5, tiny.VOCABULARY)[0].double().exp()
    order, counts = shares.argsort(descending=True).tensor_split([2, 6, 14]), Counter(drawn)
    found = [sum(counts[token] for token in part.tolist()) for part in order]
    expected = [len(drawn) * float(shares[part].sum() / shares.sum()) for part in order]
    assert chisquare(found, expected).pvalue > 0.001


def test_completions_end_where_our_own_sampler_would_end_them(server, tmp_path):
    policy, stop = servers.policy(), ("a", "<think>")
    policy.codec.eos_ids = frozenset([4])  # as after a chat template; the server thinks it is 2
    requests = [SampleRequest(SHORT, (n,)) for n in range(24)]
    with client(policy, [server], tmp_path) as sampler:
        samples = sampler.sample(requests, SamplingParams(8, 2.0, stop=stop))
        (greedy,) = sampler.sample(requests[:1], SamplingParams(1, 0))
    for sample in samples:
        ids = sample.response_ids
        ends = [n for n in range(1, len(ids) + 1) if policy.codec.has_ended(ids[:n], stop)]
        assert (sample.finish, ends, len(ids)) in [("eos", [len(ids)], len(ids)), ("length", [], 8)]
    assert {4, 5, 7} <= {x.response_ids[-1] for x in samples}
    assert any(2 in x.response_ids[:-1] for x in samples)
    best = servers.logprobs(policy.model, SHORT, (0,), 1, tiny.VOCABULARY).argmax()
    assert greedy.response_ids == (best,)


@both_ways
def test_a_running_request_outlives_updates_and_knows_its_versions(server, tmp_path, lora_rank):
    policy = endless(lora_rank)
    with client(policy, [server], tmp_path) as sampler:
        with server.slowly():
            with sampler.serving():
                future = sampler.submit(SampleRequest(SHORT, (0,)), SamplingParams(MANY))
            until(lambda: running(server))
            for _ in range(3):
                update(policy)
                sampler.sample([], SamplingParams(1))
        sample = future.result()
    versions, replayed = torch.tensor(sample.sampler_versions), endless(lora_rank)
    assert versions[0] == sample.version == 0 and bool(versions.any()) == (not lora_rank)
    for version in range(4):
        assert (gaps(replayed.model, sample)[versions == version] < CLOSE).all()
        update(replayed)


def test_an_aborted_request_is_sampled_again(server, tmp_path):
    with client(endless(0), [server], tmp_path) as sampler, sampler.serving():
        with server.slowly():
            future = sampler.submit(SampleRequest(SHORT, (0,)), SamplingParams(MANY))
            until(lambda: running(server))
            call(server, "/pause")
            call(server, "/resume")
        assert len(future.result().response_ids) == MANY


@both_ways
def test_a_server_that_a_killed_run_left_paused_is_taken_over(server, tmp_path, lora_rank):
    call(server, "/update_weight_version", {"new_version": "afterword-0123abcd-7"})
    call(server, "/pause?mode=keep")
    with client(servers.policy(lora_rank=lora_rank), [server], tmp_path) as sampler:
        assert sampler.sample([SampleRequest(SHORT, (0,))], SamplingParams(2))[0].version == 0


@pytest.mark.parametrize(
    ("request_", "sampling", "cure"),
    [
        (
            SampleRequest(SHORT, (0,)),
            SamplingParams(1, recorder=TopTokens(21)),
            "--max-logprobs 21",
        ),
        (
            SampleRequest((7,) * (servers.CONTEXT - 2), (0,)),
            SamplingParams(9),
            "larger --max-model-len",
        ),
        (
            SampleRequest((7,) * (servers.CONTEXT + 2), (0,)),
            SamplingParams(9),
            "larger --max-model-len",
        ),
    ],
)
def test_a_request_past_the_servers_limits_names_the_flag(
    server, tmp_path, request_, sampling, cure
):
    with client(endless(0), [server], tmp_path) as sampler, pytest.raises(UsageError, match=cure):
        sampler.sample([request_], sampling)


# What the probe catches.


def test_the_probe_catches_another_tokenizer(server, tmp_path):
    policy = servers.policy(tokenizer=tiny.tokenizer("ba" + tiny.LETTERS[2:]))
    assert "--tokenizer" in refusal(server, policy, tmp_path)


def test_the_probe_catches_another_base_under_an_adapter(server, tmp_path):
    assert "vllm serve MODEL" in refusal(server, servers.policy(1, lora_rank=4), tmp_path)


def test_the_probe_catches_a_short_context(server, tmp_path):
    assert "--max-model-len" in refusal(server, servers.policy(), tmp_path, new_tokens=100)


def test_too_large_an_adapter_names_the_flag(server, tmp_path):
    message = refusal(server, servers.policy(lora_rank=32), tmp_path)
    assert "--max-lora-rank of at least 32" in message


@both_ways
def test_the_probe_catches_weights_that_are_one_small_step_old(
    server, tmp_path, monkeypatch, lora_rank
):
    policy, reload, load_adapter = (
        servers.policy(lora_rank=lora_rank),
        VLLMClient.reload,
        VLLMClient.load_adapter,
    )
    with client(policy, [server], tmp_path) as sampler:
        for _ in range(2):
            update(policy)
            sampler.sample([], SamplingParams(1))
        (old,) = tmp_path.glob("*-2")
        monkeypatch.setattr(VLLMClient, "reload", lambda self, _: reload(self, old))
        monkeypatch.setattr(
            VLLMClient,
            "load_adapter",
            lambda self, name, _, rank: load_adapter(self, name, old, rank),
        )
        update(policy, 1e-3 if lora_rank else 1e-4)
        with pytest.raises(UsageError, match="still answers with the weights of step 2"):
            sampler.sample([], SamplingParams(1))


# These end the server, so they come last.


def test_a_bad_weights_path_is_fatal_though_health_says_200(server, tmp_path, monkeypatch):
    reload = VLLMClient.reload
    monkeypatch.setattr(VLLMClient, "reload", lambda self, _: reload(self, tmp_path / "unshared"))
    message = refusal(server, servers.policy(), tmp_path / "weights")
    assert "status 500" in message and "see --out at the same path" in message
    assert call(server, "/health").status_code == 200
    call(server, "/resume")
    assert generate(server).status_code == 500
    until(lambda: not server.is_up)


def test_raw_logprobs_ignore_the_temperature(raw_server):
    assert errors(servers.model(), SHORT, choice(raw_server, temperature=0.7)).max() < CLOSE


@pytest.mark.parametrize("temperature", [0.7, 0.99, 1.2])
def test_the_probe_catches_raw_logprobs(raw_server, tmp_path, temperature):
    message = refusal(raw_server, servers.policy(), tmp_path, temperature=temperature)
    assert "before the temperature" in message and "--logprobs-mode processed_logprobs" in message


def test_an_adapter_that_was_deleted_is_fatal_once_it_was_evicted(raw_server, tmp_path):
    name, _ = load_adapter(raw_server, tmp_path / "first")
    shutil.rmtree(tmp_path / "first")
    assert generate(raw_server, model=name).status_code == 200
    load_adapter(raw_server, tmp_path / "second")
    assert generate(raw_server, model=name).status_code == 500
    until(lambda: not raw_server.is_up)
