"""`tools`: functions that the model calls."""

import asyncio
import functools
import json
import sys
import threading
from concurrent.futures import Future, wait
from contextlib import nullcontext
from types import SimpleNamespace

import chats
import pytest
import tiny
from chats import call, reply, result, user
from transformers.utils import get_json_schema

from afterword import UsageError
from afterword.chat.codec import Codec
from afterword.data.prompts import with_prompts
from afterword.data.table import read_table
from afterword.inference.settings import EvalSettings
from afterword.rollouts.episodes import driver
from afterword.rollouts.episodes.tools import ToolWay
from afterword.rollouts.episodes.way import Rollout
from afterword.rollouts.prompts import encode_task
from afterword.rollouts.summary import summarise
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.runner import Runner
from afterword.trajectory import Trajectory

END = "<|im_end|>"
SMOL = chats.tokenizer("smollm2", END)
RELEASED = threading.Event()


def tide(port: str):
    """Tides.

    Args:
        port: A port.
    """
    if port == "exit":
        sys.exit(3)
    if port == "hang":
        RELEASED.wait()
    return {"Hull": "7", "Oban": {"at": 9}, "Odd": "\ud800"}[port]


async def moon():
    """The moon."""
    await asyncio.sleep(0)
    return "full"


def written(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def play(script, **settings):
    """Play one episode with a sampler that says the script's lines."""
    given = {"model": "-", "data": ["Tide?"], "chat": True, "tools": [tide, moon]} | settings
    settings, codec, lines = EvalSettings.parse(given), Codec(SMOL, None), iter(script)

    def submit(request, sampling):
        text, future = next(lines), Future()
        (ids,) = codec.encode([text + END])
        future.set_result(
            Trajectory(prompt_ids=request.prompt_ids, response_ids=ids, completion=text)
        )
        return future

    sampler = SimpleNamespace(submit=submit, serving=nullcontext, wait=wait)
    table = with_prompts(read_table(settings.inputs.data), settings.inputs)
    request = SampleRequest(encode_task(table, codec, settings)[0].ids, (0,))
    rollout = Rollout(ToolWay(settings, table, codec), 0, request, SamplingParams(8), sampler)
    return driver.play([rollout], sampler)[0]


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def test_plain_and_async_tools_answer_in_order():
    script = [written("tide", port="Oban") + written("moon"), written("tide", port="Odd"), "Nine."]
    episode = play(script)
    assert results(episode) == ['{"at": 9}', "full", "?"]
    assert (episode.finish, episode.completion, len(episode.rows)) == ("eos", "Nine.", 1)
    assert SMOL.decode(episode.action_ids) == END.join(script) + END
    assert SMOL.decode(episode.prompt_ids).count('"description": "The moon."') == 1


def test_every_failure_is_a_message_and_a_metric():
    calls = [written("tide", port=port) for port in ("Rye", "exit", "hang", "Hull")]
    script = ["<tool_call>{", written("sun"), written("tide", bay=1), *calls, "Seven."]
    episode = play(script, env_timeout=0.2)
    RELEASED.set()
    causes = ["malformed", "no tool is named sun", "'bay'", "KeyError", "SystemExit", "timed out"]
    *errors, last = results(episode)
    assert all(x.startswith("Error") and y in x for x, y in zip(errors, causes, strict=True))
    assert last == "7" and __file__ not in "".join(errors)
    metrics = summarise([episode])
    assert [metrics[x] for x in ("tools/calls", "tools/failed", "turns/forked")] == [7, 6 / 7, 0]


def test_calls_that_were_not_run_are_no_successes():
    episode = play([written("tide", port="Rye")] * 2, max_turns=2)
    assert summarise([episode])["tools/failed"] == 1


def test_limits_end_an_episode_as_length():
    episode = play([written("moon")] * 2, max_turns=2)
    assert (episode.finish, results(episode)) == ("length", ["full"])
    short = play([written("moon")], max_episode_tokens=len(episode.prompt_ids) + 20)
    assert (short.finish, len(short.turns)) == ("length", 1) and "failure" not in short.notes
    assert "no room" in play([], max_episode_tokens=20).notes["failure"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat": False}, "tools need --chat"),
        ({"tools": [written]}, "written needs type hints"),
        ({"tools": [tide, tide]}, "Two tools are named tide"),
        ({"env": object}, "tools would be ignored"),
        ({"lock_step": False}, "lock_step would be ignored"),
    ],
)
def test_mistakes_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        play([], **settings)


@pytest.mark.parametrize("tool", [tide, get_json_schema(tide)], ids=["function", "schema"])
def test_supervised_data_has_the_same_plain_tools_as_sampling(tmp_path, tool):
    episode = play([written("tide", port="Hull"), "Seven."], tools=[tide])
    messages = [user("Tide?"), call({"port": "Hull"}), result("7"), reply("Seven.")]
    data = [{"messages": messages, "tools": [tool]}]
    assert chats.supervised(tmp_path, data, SMOL) == [chats.trained(episode.rows, SMOL)]


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A tiny model that has learnt to call the tool. Its template only names the first tool."""
    tokenizer = chats.tokenizer("qwen2_5", END)
    tokenizer.chat_template = (
        "{{ tools[0].function.name if tools }}"
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% for c in m.tool_calls %}"
        "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    tokenizer.add_tokens([written("tide", port=port) for port in ("Hull", "Rye")])
    data = [
        {
            "messages": [user("Tide?"), call({"port": port}), result(told), reply(said)],
            "tools": [tide],
        }
        for port, told, said in [("Hull", "7", "7"), ("Rye", "Error: KeyError: 'Rye'", "no")]
    ]
    run = tiny.train(
        tmp_path_factory.mktemp("caller"),
        **{"algorithm": "sft", "reward": None, "group_size": None, "max_new_tokens": None},
        **{"model": chats.model(tokenizer), "tokenizer": tokenizer, "data": data},
        steps=60,
        prompts_per_step=2,
        lr=1e-2,
    )
    return str(run.folder)


@pytest.mark.parametrize("algorithm", ["grpo", "klpo"])
def test_training_scores_the_messages_and_matches_the_sampler(train, caller, algorithm):
    def used_the_tool(completions):
        return [float([m["content"] for m in x[1:]] == ["7", "7"]) for x in completions]

    settings = {"model": caller, "data": ["Tide?"], "chat": True, "tools": tide, "steps": 1}
    run = train(**settings, algorithm=algorithm, reward=used_the_tool, report=True)
    assert 0 < run.metrics["reward/mean"] < 1 and 0 < run.metrics["tools/failed"] < 1
    assert algorithm == "klpo" or run.metrics["mismatch/max"] < 1e-4
    page = (run.folder / "report.html").read_text()
    assert r'{"role":"call","parts":["tide {\"port\": \"Hull\"}"]}' in page
    assert '{"role":"tool","parts":["7"]}' in page


def test_sampling_goes_on_while_a_tool_waits_on_the_main_thread(train, caller, monkeypatch):
    step, sampled_meanwhile, waits = Runner.step, threading.Event(), []

    def watched(*arguments):
        if threading.current_thread() is not threading.main_thread():
            sampled_meanwhile.set()
        return step(*arguments)

    @functools.wraps(tide)
    def slow(port):
        if threading.current_thread() is threading.main_thread():
            waits.append(sampled_meanwhile.wait(20))
        return tide(port)

    monkeypatch.setattr(Runner, "step", watched)
    run = train(model=caller, data=["Tide?"], chat=True, tools=slow, steps=1, reward="regex:7")
    assert waits == [True] and run.metrics["mismatch/max"] < 1e-4


def test_the_commands_take_tools_by_name(cli, caller, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Tide?", "answer": 7}))
    tools = "--tools", f"{__file__}:tide", f"{__file__}:moon"
    task = "--model", caller, "--data", "rows.jsonl", "--chat", "--reward", "exact", *tools
    status, out, _ = cli("eval", *task, "--samples", 16, "--max-new-tokens", 4)
    assert status == 0 and 0 < json.loads(out)["reward/mean"] < 1
    assert cli("collect", *task, "--steps", 1, "--max-new-tokens", 4, "--out", "store")[0] == 0
