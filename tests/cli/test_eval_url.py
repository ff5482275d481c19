"""`eval --url`, against `serve` and against servers that misbehave."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny

import afterword
from afterword import UsageError

KEY, OTHER_KEY = "Zq7madeUp01x9Kd3Lm5Np8Rs2Tv", "Zq7madeUp02x9Kd3Lm5Np8Rs2Tv"


def completion(finish="stop", tokens=2, **message):
    choice = {"message": message, "finish_reason": finish}
    return 200, {"choices": [choice], "usage": {"completion_tokens": tokens}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body | {"path": self.path, "headers": str(self.headers)})
        status, reply = self.server.answer(body)
        self.send_response(status)
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.requests, made.url = [], f"http://127.0.0.1:{made.server_port}/v1"
        defaults = {"model": "some/name", "data": ["a", "b"], "chat": True, "reward": "regex:y"}
        made.evaluate = lambda **given: afterword.evaluate(url=made.url, **defaults | given)
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()


def test_a_served_model_scores_as_its_run_does_with_the_runs_prompts(train, model_folder):
    def reward(completions):  # a server strips the spaces around thinking
        return tiny.noise("".join(x[-1]["content"].split()) for x in completions)

    run = train(model=model_folder, steps=1, chat=True, system_prompt="h 1", stop=["3"]).folder
    given = {"data": tiny.PROMPTS, "reward": reward, "temperature": 0, "max_new_tokens": 5}
    with afterword.load(run / "model", precision="fp32").serve(system_prompt="", stop=[]) as url:
        paired = afterword.evaluate(url=url, model="any", against=run, precision="fp32", **given)
        alone = afterword.evaluate(url=url, model="any", chat=True, **given)
    assert (paired["difference"], paired["difference/prompts"]) == (0, 6)
    assert paired["reward/interval"] == paired["against/reward/interval"]
    assert alone["reward/mean"] != paired["reward/mean"] and "repetition" not in alone


def test_plain_text_is_completed_with_the_given_sampling_and_keeps_its_stop(server, tmp_path):
    choice = {"text": "y.z", "finish_reason": "length"}
    server.answer = lambda _: (200, {"choices": [choice], "usage": {"completion_tokens": 3}})
    given = {"samples": 2, "temperature": 0.5, "max_new_tokens": 3, "stop": "."}
    scores = server.evaluate(chat=False, save_samples=tmp_path / "samples.jsonl", **given)
    assert (scores["pass@2"], scores["length/mean"], scores["length/truncated"]) == (1, 3, 0)
    assert {line["completion"] for line in tiny.lines(tmp_path / "samples.jsonl")} == {"y."}
    sent = {"path": "/v1/completions", "temperature": 0.5, "top_p": 1, "max_tokens": 3}
    assert all(request.items() >= sent.items() for request in server.requests)
    assert len({request["seed"] for request in server.requests}) == 4


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        (completion(content="7", reasoning_content="8"), 1),
        (completion(content="8\n</think>\n\n7"), 1),
        (completion("length", content=None, reasoning="7"), 0),
    ],
)
def test_thinking_is_no_part_of_the_answer(server, reply, score):
    server.answer = lambda _: reply
    scores = server.evaluate(data=[{"prompt": "a", "answer": "7"}], reward="exact")
    assert scores["reward/mean"] == score


def double(number: int) -> int:
    """Double a number.

    Args:
        number: The number.
    """
    return 2 * number


def test_tools_are_called_until_the_server_answers(server):
    def answer(body):
        last = body["messages"][-1]
        if last["role"] == "tool":
            return completion(content=last["content"])
        arguments = "{" if last["content"] == "garbled" else '{"number": 21}'
        call = {"id": "c1", "function": {"name": "double", "arguments": arguments}}
        return completion("tool_calls", content=None, tool_calls=[call])

    server.answer, given = (
        answer,
        {"tools": [double], "data": ["a", "garbled"], "reward": "regex:42"},
    )
    scores = server.evaluate(concurrency=1, **given)
    assert (scores["reward/mean"], scores["turns/mean"], scores["length/mean"]) == (1, 2.5, 5)
    assert scores["tools/failed"] == pytest.approx(1 / 3)
    _, called, result = server.requests[1]["messages"]
    assert called["tool_calls"][0]["function"]["arguments"] == '{"number": 21}'
    assert result["tool_call_id"] == "c1"
    assert server.requests[0]["tools"][0]["function"]["name"] == "double"
    assert server.evaluate(max_turns=1, **given)["length/truncated"] == 1


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((500, {"error": f"overloaded {KEY}"}), "status 500 for .* 2.*overloaded"),
        ((400, {}), "status 400"),
        ((401, KEY[:20]), "Set AFTERWORD_EVAL_API_KEY"),
        ((307, {}), "redirects"),
        ((200, {"error": KEY}), "no whole completion"),
        (completion("abort", content="y"), "no whole completion"),
        (completion(content="y", tokens=300), "does not obey max_new_tokens"),
    ],
)
def test_a_request_that_fails_gives_no_score_and_shows_no_key(server, monkeypatch, reply, message):
    monkeypatch.setenv("AFTERWORD_EVAL_API_KEY", KEY)
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "AFTERWORD_JUDGE_API_KEY", "AFTERWORD_API_KEY"):
        monkeypatch.setenv(name, OTHER_KEY)
    server.answer = lambda x: (
        reply if x["messages"][0]["content"] == "b" else completion(content="")
    )
    with pytest.raises(UsageError, match=message) as raised:
        server.evaluate()
    assert KEY[:12] not in str(raised.value) and OTHER_KEY not in str(server.requests)
    assert all(f"Bearer {KEY}" in request["headers"] for request in server.requests)


def test_a_passing_failure_is_tried_again(server):
    server.answer = lambda _: (429, {}) if len(server.requests) < 3 else completion(content="y")
    assert server.evaluate(concurrency=1)["reward/mean"] == 1 and len(server.requests) == 4


def test_what_a_server_cannot_obey_is_refused_before_any_request(server):
    unsent = {"top_k": 5, "chat_template_kwargs": {"a": 1}, "precision": "bf16", "env": "a.py:B"}
    for name, value in unsent.items():
        with pytest.raises(UsageError, match=f"{name} would be ignored"):
            server.evaluate(**{name: value})
    begun = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = {"does not continue": {"prompt": begun}}
    rows["cannot pass"] = {"prompt": "a", "chat_template_kwargs": {"a": 1}}
    for message, row in rows.items():
        with pytest.raises(UsageError, match=message):
            server.evaluate(data=[{"prompt": "a"}, row])
    with pytest.raises(UsageError, match="AFTERWORD_EVAL_API_KEY") as raised:
        afterword.evaluate(url=f"{server.url}?key={KEY}", model="a", data=["a"], reward="regex:a")
    assert KEY not in str(raised.value) and not server.requests
