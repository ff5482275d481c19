"""What an agent is given, and what is left of it when it or the run ends."""

import contextlib
import json
import os
import selectors
import signal
import sys
import threading
import time
from pathlib import Path

import faulty_agent
import psutil
import pytest
import scoring
from chats import user
from faulty_agent import post

import afterword

TRACING = "OPENAI_AGENTS_DISABLE_TRACING"
REPLIES = f'"{sys.executable}" -S "{faulty_agent.__file__}"'


@pytest.fixture
def evaluate(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(TRACING, "")  # so that it is restored
    monkeypatch.delenv(TRACING)
    row = {"prompt": "1", "fault": None, "folder": "."}
    given = {"model": model_folder, "data": [row], "max_new_tokens": 2}
    return lambda **settings: afterword.evaluate(**given | settings)


def has_ended(pid):
    try:
        process = psutil.Process(int(pid))
        deadline = time.monotonic() + 5
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.01)
        if process.status() == psutil.STATUS_ZOMBIE:
            return True
        process.kill()
    except psutil.NoSuchProcess:
        return True
    return False


def variables_of(evaluate, prefix=""):
    dump = "import json, os; json.dump(dict(os.environ), open('seen', 'w'))"
    evaluate(agent_command=f'{prefix} "{sys.executable}" -Sc "{dump}"; {REPLIES}')
    return json.loads(Path("seen").read_text())


def test_providers_keys_are_withheld_unless_the_command_passes_them_on(evaluate, monkeypatch):
    withheld = ["ANTHROPIC_API_KEY", "GEMINI_API_KEY", "GROQ_API_KEY", "AFTERWORD_JUDGE_API_KEY"]
    withheld += ["ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_IDENTITY_TOKEN", "ANTHROPIC_PROFILE"]
    for name in [*withheld, "SEARCH_API_KEY"]:
        monkeypatch.setenv(name, "made-up")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:9")
    seen = variables_of(evaluate)
    assert seen.pop("ANTHROPIC_API_KEY") == seen["OPENAI_API_KEY"] != "made-up"
    assert not seen.keys() & set(withheld) and seen["SEARCH_API_KEY"] == "made-up"
    assert seen["ANTHROPIC_BASE_URL"] + "/v1" == seen["OPENAI_BASE_URL"] and seen[TRACING] == "1"
    seen = variables_of(evaluate, 'ANTHROPIC_API_KEY="$ANTHROPIC_API_KEY"')
    assert seen.keys() & set(withheld) == {"ANTHROPIC_API_KEY"}
    assert seen["ANTHROPIC_API_KEY"] == "made-up"
    assert seen["ANTHROPIC_BASE_URL"] == "http://127.0.0.1:9"


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_the_agents_sdk_traces_only_if_asked(evaluate, monkeypatch, is_asked_for):
    from agents import tracing
    from agents.tracing.provider import DefaultTraceProvider

    provider = DefaultTraceProvider()  # with no exporter
    monkeypatch.setattr(tracing.setup, "GLOBAL_TRACE_PROVIDER", provider)
    tracing.trace("earlier")  # at which the SDK reads its variable, once
    if is_asked_for:
        monkeypatch.setenv(TRACING, "0")

    async def agent(base_url, api_key):
        await post(base_url, api_key, [user("a")])
        return tracing.trace("rollout").export() is not None

    assert evaluate(agent=agent)["reward/mean"] == is_asked_for


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("command", ["eval", "collect"])
def test_a_signal_ends_the_agents_commands(cli, model_folder, command, number):
    pids = Path("pids")

    def send():
        while not (pids.exists() and pids.read_text()):
            time.sleep(0.01)
        if signal.getsignal(number) != signal.SIG_DFL:  # which would end the tests
            os.kill(os.getpid(), number)

    threading.Thread(target=send, daemon=True).start()
    flags = ["--model", model_folder, "--data", "prompts.jsonl", "--agent-timeout", 3]
    flags += ["--out", "store", "--steps", 1, "--group-size", 1] if command == "collect" else []
    earlier = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit) as ending:
            cli(command, *flags, "--agent-command", "sleep 60 & echo $! $$ >> pids; wait")
    finally:
        signal.signal(number, earlier)
    assert ending.value.code == 128 + number and all(map(has_ended, pids.read_text().split()))


def test_commands_need_no_process_groups_and_no_select_on_pipes(evaluate, monkeypatch):
    register = selectors.DefaultSelector.register

    def sockets_only(self, file, *arguments):
        assert not hasattr(file, "read")
        return register(self, file, *arguments)

    monkeypatch.delattr(os, "killpg")
    monkeypatch.setattr(selectors.DefaultSelector, "register", sockets_only)
    assert evaluate(agent_command=REPLIES)["reward/mean"] == 1
    with contextlib.suppress(afterword.UsageError):  # no rollout has a score
        evaluate(agent_command="sleep 60 & echo $! $$ > pids; wait", agent_timeout=0.5)
    assert all(map(has_ended, Path("pids").read_text().split()))


def test_reward_workers_need_no_process_groups(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os\ndel os.killpg, os.setsid, os.getpgid")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")

    def reward(completions):
        return [float(hasattr(os, "killpg"))]

    assert scoring.totals(reward, ["a"], reward_workers=1) == [0]


def test_an_agent_that_calls_past_max_turns_is_told_so(evaluate, caplog):
    async def agent(base_url, api_key):
        while True:
            with contextlib.suppress(ValueError):  # a refusal is no stream
                await post(base_url, api_key, [user(str(time.time()))])

    with contextlib.suppress(afterword.UsageError):
        evaluate(agent=agent, max_turns=1, agent_timeout=0.5)
    assert "(max_turns)" in caplog.text and "neither" not in caplog.text


def test_a_function_that_outlives_its_rollout_is_named(evaluate, caplog):
    released = threading.Event()

    def stuck(base_url, api_key):
        released.wait()

    with contextlib.suppress(afterword.UsageError):
        evaluate(agent=stuck, agent_timeout=0.1)
    released.set()
    assert "stuck (" in caplog.text and "timed out and is still running" in caplog.text
