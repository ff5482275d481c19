"""Tools that loop, wait, or return far too much."""

import asyncio
import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext
from types import SimpleNamespace

import chats
import psutil
import pytest

from afterword.chat.codec import Codec
from afterword.data.prompts import with_prompts
from afterword.data.table import read_table
from afterword.inference.settings import EvalSettings
from afterword.rollouts.episodes import driver
from afterword.rollouts.episodes.tools import ToolWay
from afterword.rollouts.episodes.way import Rollout
from afterword.rollouts.prompts import encode_task
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.trajectory import Trajectory

END = "<|im_end|>"
SMOL = chats.tokenizer("smollm2", END)
TIMED_OUT = "Error: the tool timed out."


def play(work, scripts, **settings):
    """Play an episode for each script, which lists the arguments of its calls to `work`."""

    def tool(what: str):
        """Work.

        Args:
            what: What to do.
        """
        return work(what)

    given = {"model": "-", "data": ["Go."], "chat": True, "tools": [tool]} | settings
    settings, codec = EvalSettings.parse(given), Codec(SMOL, None)
    lines = [iter(script) for script in scripts]

    def submit(request, sampling):
        what, future = next(lines[request.group], None), Future()
        call = json.dumps({"name": "tool", "arguments": {"what": what}})
        text = f"<tool_call>{call}</tool_call>" if what else "Done."
        (ids,) = codec.encode([text + END])
        future.set_result(
            Trajectory(prompt_ids=request.prompt_ids, response_ids=ids, completion=text)
        )
        return future

    sampler = SimpleNamespace(
        submit=submit, serving=nullcontext, wait=lambda *x: wait(*x, return_when=FIRST_COMPLETED)
    )
    table = with_prompts(read_table(settings.inputs.data), settings.inputs)
    ids = encode_task(table, codec, settings)[0].ids
    requests = [SampleRequest(ids, (0,), group=group) for group in range(len(scripts))]
    way = ToolWay(settings, table, codec)
    return driver.play([Rollout(way, 0, x, SamplingParams(8), sampler) for x in requests], sampler)


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


@pytest.fixture
def released():
    """Ends the loops that a test leaves, if they were not stopped."""
    event = threading.Event()
    yield event
    event.set()


def test_a_busy_loop_stops_at_its_timeout_and_the_tool_keeps_its_state(released, caplog):
    inside, calls = [], []

    def work(what):
        calls.append(what)
        inside.append(what)
        try:
            exec(what, {"released": released})
        finally:
            inside.remove(what)
        return calls.count(what)

    loop = "while not released.is_set(): pass"
    episodes = play(work, [[loop, "pass"], [loop, "pass"]], env_timeout=0.1)
    assert not inside and sorted(map(results, episodes)) == [[TIMED_OUT, "1"], [TIMED_OUT, "2"]]
    assert caplog.text.count("The tool tool timed out") == 1


def test_a_loop_that_calls_nothing_and_one_that_holds_the_gil_stop_too():
    def work(what):
        assert threading.current_thread() is threading.main_thread()  # or it would never end
        exec(what, {"re": re})

    script = ["while True: pass", "9**9**9", "re.match('(a+)+$', 'a' * 64 + 'b')"]
    episodes = play(work, [[x] for x in script], env_timeout=0.05)
    assert list(map(results, episodes)) == [[TIMED_OUT]] * 3


def test_a_tool_that_waits_holds_up_only_its_own_episode():
    other_is_done = threading.Event()

    def work(what):
        if what == "last":
            other_is_done.set()
        return other_is_done.wait(20) if what == "wait" else what

    episodes = play(work, [["wait"], ["wait"], ["a", "b", "last"]])
    assert list(map(results, episodes)) == [["True"], ["True"], ["a", "b", "last"]]


def test_short_waits_come_to_overlap():
    def work(what):
        time.sleep(0.03)
        return threading.current_thread() is threading.main_thread()

    on_main_thread = [results(x) == ["True"] for x in play(work, [["a"]] * 40)]
    assert sum(on_main_thread) < 30


def test_a_process_that_a_late_tool_waits_for_is_killed(caplog):
    def work(what):
        subprocess.run([sys.executable, "-Sc", "import time; time.sleep(30)", "a late tool"])

    episodes = play(work, [["a"]] * 3, env_timeout=0.7)
    alive = [x for x in psutil.Process().children() if x.status() != psutil.STATUS_ZOMBIE]
    assert not [x for x in alive if "a late tool" in x.cmdline()]
    assert list(map(results, episodes)) == [[TIMED_OUT]] * 3


def test_a_call_that_cannot_be_stopped_is_named(released, caplog):
    def stuck(what):
        released.wait()

    play(stuck, [["a"], ["b"]], env_timeout=0.5)
    assert re.search(r"stuck \(.*unruly_tools.py, line \d+\) timed out and is still", caplog.text)


def test_a_tool_may_run_its_own_event_loop_inside_a_notebooks():
    async def notebook():
        return play(lambda what: asyncio.run(asyncio.sleep(0, what)), [["a"]])

    assert results(asyncio.run(notebook())[0]) == ["a"]


def test_a_huge_result_is_named_and_never_encoded_whole(monkeypatch, caplog):
    sizes, encode = [], type(SMOL).__call__

    def measured(self, text, **options):
        sizes.append(len("".join(text)))
        assert sum(sizes) < 500_000
        return encode(self, text, **options)

    monkeypatch.setattr(type(SMOL), "__call__", measured)
    scripts = [["2000000"], ["2000000"], ["3"]]
    *huge, small = play(lambda what: "tide " * int(what), scripts, max_episode_tokens=4000)
    assert [(x.finish, len(x.turns)) for x in huge] == [("length", 1)] * 2
    assert small.finish == "eos" and results(small) == ["tide " * 3]
    assert caplog.text.count("The tool tool returned 10,000,000 characters") == 1


def test_a_key_in_a_tools_error_does_not_reach_the_chat(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "made-up-0123456789")

    def work(what):
        raise OSError("403 for /search?k=made-up-0123456789")

    assert results(play(work, [["a"]])[0]) == ["Error: OSError: 403 for /search?k=<hidden>"]
