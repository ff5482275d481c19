"""Sampling from stand-in servers that fail. tests/long has the contract, and more whole runs."""

import re
import threading
from types import SimpleNamespace

import pytest
import servers
from servers import SHORT, call, client, gaps, refusal, running, until, update

import afterword
from afterword.errors import RunError, UsageError
from afterword.methods.registry import train_settings
from afterword.sampling import interface
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.remote import pool

both_ways = pytest.mark.parametrize("lora_rank", [0, 4], ids=["full", "lora"])


def test_a_run_gives_each_step_its_weights_and_leaves_nothing_behind(train, served, stand_in):
    options = {"temperature": 0.8, "eval_data": ["ba"], "eval_temperature": 0, "group_size": 2}
    run = train(model=served, server=stand_in().url, lr=1e-2, **options)
    assert run.metrics["mismatch/max"] < 1e-3
    assert [{x.version for x in batch} for batch in run.watch.batches] == [{0}, {1}]
    assert not (run.folder / "server").exists()
    assert "servers" not in [thread.name for thread in threading.enumerate()]


def test_a_dry_run_plans_no_cache_and_leaves_the_server_alone(served, stand_in, tmp_path):
    server, task = stand_in(), {"model": served, "data": ["ab"], "reward": "regex:a"}
    task |= {"max_new_tokens": 4, "out": tmp_path / "run", "dry_run": True}
    assert "kv_cache_gb" in afterword.train(**task)["settings"]
    assert "kv_cache_gb" not in afterword.train(**task, server=server.url)["settings"]
    assert server.engine.label == "default" and not server.routes.seen


def test_a_system_with_no_sysconf_samples_too(stand_in, tmp_path, monkeypatch):
    server, policy = stand_in(), servers.policy()
    monkeypatch.setattr(pool, "os", SimpleNamespace())
    with client(policy, [server], tmp_path) as sampler:
        (sample,) = sampler.sample([SampleRequest(SHORT, (0,))], SamplingParams(4))
    assert gaps(policy.model, sample).max() < 1e-4


def test_sampling_goes_on_past_a_stop_string_that_does_not_apply(stand_in, tmp_path):
    policy, letters = servers.policy(), tuple("abcdefgh0123456789")
    policy.codec.eos_ids = frozenset()

    def is_second(text):
        return sum(map(re.sub("<.*?>", "", text).count, letters)) > 1

    stop = interface.ConditionalStop(letters, is_second)
    requests = [SampleRequest(SHORT, (seed,)) for seed in range(6)]
    with client(policy, [stand_in()], tmp_path) as sampler:
        samples = sampler.sample(requests, SamplingParams(12, conditional_stop=stop))
    for sample in samples:
        assert (sample.finish == "eos") == is_second(sample.completion)
        assert sample.finish == "eos" or len(sample.response_ids) == 12
        assert not is_second(policy.codec.completion(SHORT, sample.response_ids[:-1]))
        assert gaps(policy.model, sample).max() < 1e-4
    assert "eos" in [sample.finish for sample in samples]


@both_ways
def test_a_server_that_restarts_is_given_the_weights_again(stand_in, tmp_path, lora_rank):
    server, policy = stand_in(), servers.policy(lora_rank=lora_rank)
    policy.codec.eos_ids = frozenset()
    update(policy)
    with client(policy, [server], tmp_path) as sampler, sampler.serving(), server.slowly():
        future = sampler.submit(SampleRequest(SHORT, (0,)), SamplingParams(20))
        until(lambda: running(server))
        server.stop()
        server.start()
        assert gaps(policy.model, future.result()).max() < 1e-4


@both_ways
def test_an_answer_from_a_server_that_restarted_unseen_is_not_used(stand_in, tmp_path, lora_rank):
    server, policy = stand_in(), servers.policy(lora_rank=lora_rank)
    update(policy)
    with client(policy, [server], tmp_path) as sampler, sampler.serving():
        server.stop()
        server.start()
        (sample,) = sampler.sample([SampleRequest(SHORT, (0,))], SamplingParams(4))
    assert gaps(policy.model, sample).max() < 1e-4


def test_a_server_that_hangs_is_left_out(stand_in, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(pool, "_POLL_SECONDS", 0.1)
    hanging, other, release = stand_in(), stand_in(), threading.Event()
    with client(servers.policy(), [hanging, other], tmp_path) as sampler, sampler.serving():
        sampler._pool.replicas[0].server.seconds = 0.1
        hanging.loop.call_soon_threadsafe(release.wait)
        try:
            sampler.submit(SampleRequest(SHORT, (0,), group=0), SamplingParams(2)).result()
        finally:
            release.set()
    assert other.asked == [SHORT] and "did not answer" in caplog.text


def test_a_server_that_comes_back_wrong_stops_the_run(stand_in, tmp_path):
    server = stand_in()
    with client(servers.policy(), [server], tmp_path, 0.7) as sampler:
        sampler.sample([], SamplingParams(1))
        server.stop()
        server.options.logprobs_mode = "processed_logits"
        server.start()
        with pytest.raises(UsageError, match=r"returns logits.*--logprobs-mode processed_logprobs"):
            sampler.sample([SampleRequest(SHORT, (0,))], SamplingParams(2))


def test_a_request_that_always_fails_is_given_up(stand_in, tmp_path):
    server = stand_in()
    with client(servers.policy(), [server], tmp_path) as sampler:
        sampler.sample([], SamplingParams(1))
        sampler._pool.seconds = 0.1
        call(server, "/pause")
        with pytest.raises(RunError, match=r"Row 3 failed \d+ times.*status 503"):
            sampler.sample([SampleRequest(SHORT, (0,), "Row 3")], SamplingParams(2))


def test_two_runs_cannot_share_a_server(stand_in, tmp_path):
    server = stand_in()
    with (
        client(servers.policy(), [server], tmp_path / "first") as first,
        client(servers.policy(1), [server], tmp_path / "second") as second,
    ):
        first.sample([], SamplingParams(1))
        second.sample([], SamplingParams(1))
        with pytest.raises(UsageError, match="taken by another run"):
            first.sample([SampleRequest(SHORT, (0,))], SamplingParams(2))


def test_an_adapter_is_not_put_on_the_weights_of_an_earlier_run(stand_in, tmp_path):
    server, earlier = stand_in(), servers.policy()
    update(earlier, 1e-4)
    with client(earlier, [server], tmp_path) as sampler:
        sampler.sample([], SamplingParams(1))
    assert "an earlier run trained" in refusal(server, servers.policy(lora_rank=4), tmp_path)


def test_a_cancelled_request_ends_on_the_server(stand_in, tmp_path):
    server, policy = stand_in(), servers.policy()
    policy.codec.eos_ids = frozenset()
    with client(policy, [server], tmp_path) as sampler, sampler.serving(), server.slowly():
        future = sampler.submit(SampleRequest(SHORT, (0,)), SamplingParams(200))
        until(lambda: running(server))
        (sequence,) = server.engine.running
        future.cancel()
        sampler.wait([future])
        until(lambda: not running(server))
    assert len(sequence.ids) < 200


def test_raw_logprobs_pass_at_temperature_1_and_a_key_is_sent(stand_in, tmp_path, monkeypatch):
    server = stand_in([*servers.RAW_FLAGS, "--api-key", "secret"])
    assert "Set VLLM_API_KEY" in refusal(server, servers.policy(), tmp_path)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    with client(servers.policy(), [server], tmp_path) as sampler:
        assert sampler.sample([SampleRequest(SHORT, (0,))], SamplingParams(2))


@pytest.mark.parametrize(
    ("route", "cure"),
    [
        ("/weight_info", "VLLM_SERVER_DEV_MODE=1"),
        ("/v1/load_lora_adapter", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
    ],
)
def test_a_closed_route_names_the_variable_that_opens_it(stand_in, tmp_path, route, cure):
    server = stand_in()
    table = {name: x for name, x in server.routes.table().items() if name != route}
    server.routes.table = lambda: table
    assert cure in refusal(server, servers.policy(lora_rank=4), tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"server": "localhost:8000"}, "give base URLs"),
        ({"server": ["http://a:1", "http://a:1/v1/"]}, "each server once"),
        ({"server": "http://me:secret@a"}, "^(?!.*secret).*VLLM_API_KEY"),
        ({"server": None, "server_timeout": 5}, "server_timeout would be ignored"),
        ({"kv_cache_gb": 1}, "kv_cache_gb would be ignored"),
        ({"temperature": 2.5}, "temperature of at most 2"),
        ({"memory": True}, "memory.*torchrun"),
        ({"algorithm": "klpo"}, "--correction topk"),
        ({"algorithm": "klpo", "correction": "topk", "record": "hidden"}, "--correction topk"),
        ({"algorithm": "sft"}, "server would be ignored"),
    ],
)
def test_what_a_server_cannot_do_is_refused_before_anything_loads(settings, message):
    with pytest.raises(UsageError, match=message):
        train_settings({"model": "m", "data": "d", "out": "o", "server": "http://a:1"} | settings)
