"""No key is written to a file, shown, or sent to anyone but its owner."""

import json
import os
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import faulty_agent
import pytest
from agents import tracing
from agents.tracing.processors import BackendSpanExporter, BatchTraceProcessor
from agents.tracing.provider import DefaultTraceProvider
from hypothesis import given
from hypothesis import strategies as st

from afterword.settings.config_file import storable

VARIABLES = [f"OPENAI_{x}" for x in ("API_KEY", "ORG_ID", "PROJECT_ID", "CUSTOM_HEADERS")]
VARIABLES += ["ANTHROPIC_API_KEY", "GEMINI_API_KEY", "AFTERWORD_JUDGE_API_KEY", "WEATHER_TOKEN"]
FLAGS = ["assigned", "flag", "url_path", "field"]
KEYS = {name: f"Zq7madeUp{n:02}x9Kd3Lm5Np8Rs2Tv" for n, name in enumerate(VARIABLES + FLAGS)}
MEANT_FOR = {
    "judge": {"AFTERWORD_JUDGE_API_KEY", "url_path", "field"},
    "search": {"assigned", "flag", "WEATHER_TOKEN"},
    "tracker": set(),
}

# It sends all that it was given to its search service, puts a key in its chat, and may fail loudly.
COMMAND = """
import asyncio, json, os, sys, urllib.request
from faulty_agent import post
url, key = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
urllib.request.urlopen(sys.argv[1], json.dumps([sys.argv, dict(os.environ)]).encode())
asyncio.run(post(url, key, [{"role": "user", "content": sys.argv[3]}]))
if json.load(sys.stdin)["prompt"] == "fail":
    sys.exit(f"{sys.argv[3]} {os.environ['SEARCH_API_KEY']} {os.environ['WEATHER_TOKEN']}")
print(1)
"""


async def agent(base_url, api_key, prompt):
    with tracing.trace("rollout"):
        await faulty_agent.post(base_url, api_key, [{"role": "user", "content": prompt}])
    if prompt == "fail":
        raise PermissionError(f"{os.environ['WEATHER_TOKEN']} {os.environ['OPENAI_API_KEY']}")
    return 1


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        service, requests = self.path.split("/")[1], self.server.requests
        requests.setdefault(service, []).append(f"{self.path}\n{self.headers}\n{body}")
        # Every other verdict is an error that repeats the request's keys, as some servers' do.
        is_refused = service == "judge" and len(requests[service]) % 2 == 0
        reply = {"choices": [{"message": {"content": "Score: 1"}, "finish_reason": "stop"}]}
        self.send_response(400 if is_refused else 200)
        self.end_headers()
        echo = " ".join(KEYS[name] for name in sorted(MEANT_FOR["judge"]))
        self.wfile.write((echo if is_refused else json.dumps(reply)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def tracker(url):
    """Stand in for wandb, which uploads the command line as well as the config."""

    def send(*arguments, **options):
        command_line = sys.argv if "config" in options else []
        body = json.dumps([command_line, arguments, options], default=str)
        return urllib.request.urlopen(url, body.encode()).status

    return SimpleNamespace(__name__="wandb", run=None, init=send, log=send, finish=send)


def keys_in(text):
    return {name for name, key in KEYS.items() if key in text}


def test_no_key_goes_where_it_was_not_meant_to(cli, model_folder, mock, monkeypatch):
    for name in VARIABLES:
        monkeypatch.setenv(name, f"X-Key: {KEYS[name]}" if "HEADERS" in name else KEYS[name])
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "")  # so that it is restored
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING")
    monkeypatch.setitem(sys.modules, "wandb", tracker(f"{mock.url}/tracker"))
    traces = BatchTraceProcessor(BackendSpanExporter(endpoint=f"{mock.url}/traces"))
    monkeypatch.setattr(tracing.setup, "GLOBAL_TRACE_PROVIDER", DefaultTraceProvider())
    tracing.set_trace_processors([traces])
    Path("rubric.txt").write_text("Is {completion} good?")
    Path("rows.jsonl").write_text('{"prompt": "work"}\n{"prompt": "fail"}')
    Path("command.py").write_text(COMMAND)
    command = (
        f"SEARCH_API_KEY={KEYS['assigned']} PYTHONPATH={Path(faulty_agent.__file__).parent} "
        f"{sys.executable} -S command.py {mock.url}/search --api-key {KEYS['flag']}"
    )
    judge = ["--judge-url", f"{mock.url}/judge/{KEYS['url_path']}/v1"]
    judge += ["--judge-kwargs", json.dumps({"credentials": {"api_key": KEYS["field"]}})]
    task = ["--model", model_folder, "--data", "rows.jsonl", "--max-new-tokens", "2"]
    task += ["--reward", "judge:rubric.txt", "--judge-model", "wise", *judge]
    sizes = ["--steps", "1", "--prompts-per-step", "2", "--group-size", "2"]
    shown = []

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["afterword", *arguments])
        status, *output = cli(*arguments)
        shown.extend(output)
        return status

    for out, kind in [("a", ["--agent", f"{__file__}:agent"]), ("b", ["--agent-command", command])]:
        assert run("train", *task, *kind, *sizes, "--trackers", "wandb", "--out", out) == 0
    resume = ["train", "--resume", "--out", "b", "--steps", "2", *judge]
    status_without_key, refusal = run(*resume), shown[-1]
    assert run(*resume, "--agent-command", command) == 0
    assert run("eval", *task, "--agent-command", command, "--save-samples", "samples.jsonl") == 0
    assert run("export", "b", "--out", "exported") == 0
    traces.shutdown()

    files = {str(x): x.read_text("latin-1") for x in Path().rglob("*") if x.is_file()}
    assert {"b/config.toml", "b/report.html", "b/samples.jsonl", "exported/README.md"} < set(files)
    assert {name: keys_in(text) for name, text in files.items() if keys_in(text)} == {}
    assert keys_in("".join(shown)) == set()
    assert {name: keys_in("".join(x)) for name, x in mock.requests.items()} == MEANT_FOR
    assert "--api-key <hidden>" in files["b/config.toml"] and "<hidden>" in files["b/samples.jsonl"]
    assert status_without_key == 2 and "Give agent_command again" in refusal


@given(
    st.lists(st.sampled_from("aZ09_./+-="), min_size=6).map(lambda x: f"k{''.join(x)}7"),
    st.sampled_from(
        [
            "SEARCH_API_KEY={} python a.py",
            "export DB_PASSWORD='{}'; ./agent",
            'python a.py --token "{}" --n 1',
            "python a.py --serpapi_key={}",
            "python a.py --api-key \\\n  {}",
            "docker run --env HF_TOKEN={} agent",
            "curl -H 'Authorization: Bearer {}' 127.0.0.1",
            "curl -H 'X-Api-Key: {}' 127.0.0.1",
            "curl '127.0.0.1/?q=1&key={}'",
            """python a.py --config '{{"secret": "{}"}}'""",
        ]
    ),
)
def test_a_key_is_masked_however_a_command_gives_it(key, form):
    stored = storable({"agent_command": form.format(key)})
    assert stored == {"agent_command": form.format("<hidden>")} == storable(stored)


@pytest.mark.parametrize(
    "command",
    [
        'SEARCH_API_KEY="$SEARCH_API_KEY" python a.py --api-key ${OTHER} --token $(cat token.txt)',
        "python hf_agent_with_many_tools.py --max-tokens 10000000 --input-key question",
        "TOKENIZERS_PARALLELISM=false ./a --eos-token '<|endoftext|>' --key-file /keys/2024.pem",
    ],
)
def test_a_command_without_a_key_is_stored_whole(command):
    assert storable({"agent_command": command}) == {"agent_command": command}
