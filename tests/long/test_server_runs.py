"""Whole runs through stand-in servers."""

import pytest
import servers
import small_runs
import tiny
from small_runs import on

from afterword.errors import RunError

both_ways = pytest.mark.parametrize("lora_rank", [0, 4], ids=["full", "lora"])


def metrics(run, name):
    return [line[name] for line in tiny.lines(run.folder / "metrics.jsonl")]


def chatting(base_url, api_key, prompt):
    messages, http = [], servers.HTTP
    for content in (prompt, "?"):
        messages.append({"role": "user", "content": content})
        body, key = {"model": "m", "messages": messages}, {"authorization": f"Bearer {api_key}"}
        reply = http.post(f"{base_url}/chat/completions", json=body, headers=key).json()
        messages.append(reply["choices"][0]["message"])
    return tiny.noise([messages])[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_rank": 4, "env": small_runs.Forgetful, "lock_step": False},
        {"agent": chatting, "reward": None},
        {"algorithm": "klpo", "correction": "topk", "budget": 4, "updates_per_batch": 2},
        {"algorithm": "klpo", "correction": "binary", "lora_rank": 4},
    ],
    ids=["env", "agent", "klpo-topk", "klpo-binary"],
)
def test_a_run_trains_on_the_weights_that_it_sampled_from(train, served, stand_in, settings):
    run = train(model=served, server=stand_in().url, group_size=2, lr=1e-2, **settings)
    assert max(metrics(run, "mismatch/max")) < 1e-3
    assert [{x.version for x in batch} for batch in run.watch.batches] == [{0}, {1}]
    assert all(x.reward is not None for batch in run.watch.batches for x in batch)
    assert min(metrics(run, "grad_norm")) > 0 and min(metrics(run, "entropy")) > 0


def test_a_teacher_grades_a_servers_samples(train, served, stand_in):
    teaching = {"algorithm": "distill", "teacher": servers.model(1), "reward": None}
    run = train(model=served, server=stand_in().url, max_lag=1, **teaching)
    assert min(metrics(run, "teacher/kl")) > 0.1 and min(metrics(run, "grad_norm")) > 0


@both_ways
def test_a_lag_is_bounded_through_a_server(train, served, stand_in, lora_rank):
    options = {"steps": 4, "group_size": 2, "max_lag": 2, "lora_rank": lora_rank}
    run = train(model=served, server=stand_in().url, **options)
    assert len(lags := metrics(run, "lag/max")) == 4 and 0 < max(lags) <= 2


@pytest.mark.parametrize(
    "task", [{"env": small_runs.Forgetful}, {"agent": chatting}], ids=["env", "agent"]
)
def test_a_group_and_its_turns_stay_on_one_server(train, served, stand_in, task):
    pair = [stand_in(), stand_in()]
    options = {"steps": 1, "prompts_per_step": 2, "group_size": 2}
    (batch,) = train(model=served, server=[x.url for x in pair], **options, **task).watch.batches
    for group, server in enumerate(pair):
        turns = [(x.rows[turn.row], turn) for x in batch if x.group == group for turn in x.turns]
        contexts = [row.prompt_ids + row.response_ids[: turn.start] for row, turn in turns]
        assert len(contexts) > 2 and sorted(server.asked) == sorted(contexts)


def test_a_server_that_stays_down_is_left_out_and_changes_nothing(train, served, stand_in, caplog):
    options = {"model": served, "steps": 3, "group_size": 2}
    first, second = stand_in(), stand_in()
    whole = train(server=first.url, **options)
    stop = on("on_update", 1, second.stop)
    run = train(server=[first.url, second.url], callbacks=[stop], **options)
    assert second.asked and caplog.text.count(f"{second.url} cannot be reached") == 1
    assert (
        small_runs.logs(run.folder)["samples.jsonl"]
        == small_runs.logs(whole.folder)["samples.jsonl"]
    )


@pytest.mark.parametrize("task", [{}, {"agent": chatting, "max_lag": 1}], ids=["plain", "agent"])
def test_with_no_server_left_the_run_stops_saved(served, stand_in, tmp_path, caplog, task):
    server, options = stand_in(), {"model": served, "steps": 3, "group_size": 2, **task}
    down = {
        "server": server.url,
        "server_timeout": 2,
        "callbacks": [on("on_update", 1, server.stop)],
    }
    with pytest.raises(RunError, match=f"No server is left.*{server.url} cannot be reached"):
        tiny.train(tmp_path, **down, **options)
    assert "Step 1 is saved" in caplog.text
    run = tiny.train(tmp_path, server="none", resume=True, **options)
    assert metrics(run, "reward/unscored") == [0, 0, 0]
    prompts = [x["prompt"] for x in tiny.lines(tmp_path / "samples.jsonl") if x["step"] < 3]
    assert len(set(map(str, prompts))) == len(tiny.PROMPTS)
