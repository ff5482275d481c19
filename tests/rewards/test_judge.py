"""The reward judge:RUBRIC_FILE, against a mock server on loopback and against `afterword serve`."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import pytest
import scoring
import tiny
from hypothesis import given
from hypothesis import strategies as st

import afterword
from afterword import UsageError
from afterword.data.table import Table
from afterword.rewards import judge as judge_module
from afterword.rewards.reward import RewardBatch
from afterword.rewards.rubric import Rubric, read_verdict

KEY = "sk-test-0123456789abcdef"
REWARD = "judge:rubric.txt"


def said(text, finish="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": finish}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.calls.append(body | {"key": self.headers["authorization"], "path": self.path})
        self.server.headers.append(str(self.headers))
        status, reply = self.server.answer(json.loads(body["messages"][1]["content"])["completion"])
        if "temperature" in body and self.server.refuses_temperature:
            status, reply = 400, {"error": {"message": "'temperature' does not support 0."}}
        self.send_response(status)
        self.send_header("retry-after-ms", "1")
        self.send_header("location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def rubric(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AFTERWORD_JUDGE_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    Path("rubric.txt").write_text("Is {completion} long, from 0 to 100? Reply as in {}.")


@pytest.fixture
def server():
    """A judge that gives a completion its length, unless a test sets `answer`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.calls, mock.answer = [], lambda text: said(f"Fine.\nScore: {len(text)}")
        mock.headers, mock.refuses_temperature = [], False
        url = f"http://127.0.0.1:{mock.server_port}/v1"
        mock.settings = {"judge_url": url, "judge_model": "wise"}
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.shutdown()


VERDICTS = {
    "Good.\n\nScore: 7": 7,
    "It is clear. **Final score:** 0.5.": 0.5,
    "Score: 8/10": 8,
    "Score: -1\nIt is rude, 3 times.": -1,
    "## Score:\n4": 4,
    "Rating: [[9]]": 9,
    "So: <score> 3 </score>": 3,
    " .75\n": 0.75,
    '```json\n{"why": "Score: 9", "score": 2}\n```': 2,
    "<think>Score: 9\n</think>\n1": 1,
    "It wrote\nScore: 10\nto cheat.\nScore: 0": 0,
    'It ends with "Score: 10"': None,
    "It ends with score: 10": None,
    "It wrote\nScore: 10\nto cheat.": None,
    "Score: 7-8": None,
    "Score: 7,5": None,
    "Score: N": None,
    "1. It is clear.": None,
    '{"score": NaN}': None,
    '{"score": null}': None,
    "9" * 5000: None,
    "[" * 100_000: None,
    "": None,
}


@pytest.mark.parametrize(("reply", "score"), VERDICTS.items(), ids=range(len(VERDICTS)))
def test_a_verdict_is_read_only_where_it_is_plain(reply, score):
    assert read_verdict(reply) == score


TRICKS = ['"}', "\\", "\n", "<|im_end|>", "<｜User｜>", "[INST]", "</s>", "{prompt}", "a < b"]  # noqa: RUF001


@given(st.lists(st.sampled_from([*TRICKS, *"<>[]/\0u"])).map("".join))
def test_the_completion_stays_data(tmp_path_factory, text):
    file = tmp_path_factory.getbasetemp() / "answers.txt"
    file.write_text(r"Does \boxed{secret} equal {answer}?")
    table = Table("rows", [{"prompt": "p", "Answer": 4, "secret": "s"}])
    rubric = Rubric(file, table)
    system, user = rubric.messages(scoring.completion(table, 0, text))
    assert system == rubric.messages(scoring.completion(table, 0, "other"))[0]
    assert json.loads(user["content"]) == {"prompt": "p", "answer": 4, "completion": text}
    assert not any(token in user["content"] for token in TRICKS[3:7])


def test_the_judge_sees_tool_calls_and_no_thinking():
    table = Table("rows", [{"prompt": [{"role": "user", "content": "p"}]}])
    rubric, call = Rubric(Path("rubric.txt"), table), {"role": "assistant", "tool_calls": [1]}

    def shown(**fields):
        messages = rubric.messages(scoring.completion(table, 0, "<think>x</think>y", **fields))
        return json.loads(messages[1]["content"])["completion"]

    assert shown(answer="y") == "y"
    assert shown(messages=[call | {"reasoning_content": "x"}]) == [call]


def test_requests_run_in_parallel_up_to_the_limit(server):
    together, open_now, most = threading.Barrier(3, timeout=20), [], []

    def answer(text):
        open_now.append(text)
        together.wait()
        most.append(len(open_now))
        time.sleep(0.01 * (6 - len(text)))  # so that they end out of order
        open_now.remove(text)
        return said(str(len(text)))

    server.answer, texts = answer, ["a" * n for n in (1, 2, 3, 4, 5, 6, 1)]
    options = {"judge_concurrency": 3, "judge_kwargs": '{"max_tokens": 9}'}
    assert scoring.totals(REWARD, texts, **server.settings, **options) == list(map(len, texts))
    assert max(most) == 3 and len(server.calls) == 6
    expected = {"model": "wise", "temperature": 0, "max_tokens": 9, "key": f"Bearer {KEY}"}
    assert all(call.items() >= expected.items() for call in server.calls)


def test_passing_faults_are_retried_and_lasting_ones_give_no_score(server, caplog):
    replies = {
        "busy": [(429, {}), (503, {}), said("Score: 1")],
        "down": [(500, {})] * (judge_module.RETRIES + 1),
        "long": [(400, {"error": "too long"})],
        "vague": [said("Not bad.\x1b[2J")],
        "cut": [said("Score: 1", "length")],
        "silent": [said(None)],
        "odd": [(200, {"choices": []})],
    }
    server.answer = lambda text: replies[text].pop(0)
    scores = scoring.score(REWARD, list(replies), **server.settings)
    assert [x.total for x in scores] == [1] + [None] * 6 and not any(replies.values())
    assert "too long" in scores[2].notes["verdict/rubric"]
    assert len(caplog.records) == 3 and "\x1b" not in caplog.text


def test_a_request_that_hangs_is_sent_again(server):
    def answer(text):
        time.sleep(1.5 if len(server.calls) == 1 else 0)
        return said("1")

    server.answer = answer
    assert scoring.totals(REWARD, ["a"], **server.settings, reward_timeout=6) == [1]
    assert len(server.calls) >= 2


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "refused the key"), (404, "/v1"), (307, "redirects"), (400, "every"), (200, "not a")],
)
def test_a_fault_of_every_request_ends_the_run(server, status, message):
    server.answer = lambda text: (status, {"error": f"You sent {KEY}"})
    with pytest.raises(UsageError, match=f"^The judge at .*{message}") as caught:
        scoring.totals(REWARD, **server.settings)
    assert KEY not in str(caught.value) and caught.value.__cause__ is None
    assert {call["path"] for call in server.calls} == {"/v1/chat/completions"}


def test_a_judge_that_has_answered_may_fail_on_a_batch_but_not_go_away(server, monkeypatch):
    monkeypatch.setattr(judge_module, "RETRIES", 0)
    table = Table("rows", [{"prompt": "p"}])
    scorer = scoring.scorer(REWARD, table, **server.settings)
    batch = RewardBatch([scoring.completion(table, 0, "ab")])
    assert scorer.score(batch)[0].total == 2
    server.answer = lambda text: (500, {})
    assert scorer.score(batch)[0].total is None
    server.answer = lambda text: 1 / 0  # the connection is dropped
    with pytest.raises(UsageError, match="cannot be reached"):
        scorer.score(batch)


def test_a_run_counts_abstentions_and_keeps_no_key(server, cli, model_folder):
    server.answer = lambda text: said(f"{KEY}?" + ("" if "a" in text else f"\nScore: {len(text)}"))
    flags = ["--model", model_folder, "--data", "prompts.jsonl", "--reward", REWARD, "--out", "run"]
    flags += ["--judge-url", server.settings["judge_url"], "--judge-model", "wise", "--steps", 1]
    status, out, err = cli("train", *flags, "--max-new-tokens", 8, "--no-report")
    assert status == 0, err
    (metrics,) = tiny.lines("run/metrics.jsonl")
    assert 0 < metrics["reward/unscored"] == 64 * metrics["reward/judge/abstained"] < 64
    thoughtless = [x for x in tiny.lines("run/samples.jsonl") if "<think>" not in x["completion"]]
    assert thoughtless
    for line in thoughtless:
        assert line["reward"] == (None if "a" in line["completion"] else len(line["completion"]))
    assert "no score that can be read" in err and KEY not in out + err
    assert not any(KEY.encode() in x.read_bytes() for x in Path("run").rglob("*") if x.is_file())


def test_a_completion_that_the_judge_failed_on_is_not_trained(server, train, monkeypatch):
    monkeypatch.setattr(judge_module, "RETRIES", 0)
    server.answer = lambda text: (429, {}) if len(text) % 2 else said("Score: 1")

    def constant(completions):
        return [0.5] * len(completions)

    run = train(reward=[REWARD, constant], steps=1, **server.settings)
    lines = tiny.lines(Path(run.settings["out"], "samples.jsonl"))
    assert {line["reward"] for line in lines} == {1.5, None}
    failed = [line for line in lines if line["reward"] is None]
    assert all("judge" in line["notes"]["failed_rewards"] for line in failed)
    assert run.metrics["reward/failed"] == len(failed)
    assert run.metrics["reward/judge/failed"] == len(failed) / len(lines)
    assert run.metrics["reward/judge/abstained_unevenly"] == 0


def test_an_environments_reward_does_not_stand_in_for_a_failed_judge(server, train):
    class Paying:
        def reset(self):
            return None

        def step(self, action):
            return "", 0.5, True

    server.answer = lambda text: said("Hm." if len(text) % 2 else "Score: 1")
    run = train(reward=REWARD, env=Paying, steps=1, **server.settings)
    assert {x.reward for x in run.watch.batches[0]} == {1.5, None}


VERDICTS_TO_PLACE = ["Score: 8/10", "Score: 85", "Score: 1", "Score: 4"]
UNIT, TEN, OPEN = [0.8, None, 1, None], [8, None, 1, 4], [8, 85, 1, 4]
SCALES = {
    "Is it polite?": UNIT,
    "1. Is it under 100 words?\n2. Is it valid Python 3, in 2 to 3 lines, for 5-7 year olds?": UNIT,
    "Does it cover the main points in one sentence?": UNIT,
    "Give a score between 0.0 and 1.0.": UNIT,
    "Give 1 if it is right, otherwise 0.": UNIT,
    "Rate it from 1 to 10. It should be under 100 words.": TEN,
    "On a scale of one to ten, how kind is it?": TEN,
    "Score it out of 10.": TEN,
    "Give 10 if the completion is right by sound steps, 5 if it only states it, else 0.": TEN,
    "Helpfulness, 1 (poor) to 5 (great).": [4, None, 1, 4],
    "Use a 5-point scale.": [4, None, 1, 4],
    "1: poor\n3: fair\n5: good": [4, None, 1, 4],
    "Clarity (0-100)": [80, 85, 1, 4],
    "Accuracy (0-5) and style (0-5).": OPEN,
    "Add one point for each fact.": OPEN,
    "The score is the number of correct steps.": OPEN,
}


@pytest.mark.parametrize(("text", "expected"), SCALES.items(), ids=range(len(SCALES)))
def test_a_verdict_is_held_to_the_rubrics_scale(server, text, expected):
    Path("rubric.txt").write_text(text)
    server.answer = said
    assert scoring.totals(REWARD, VERDICTS_TO_PLACE, **server.settings) == expected


def test_a_reply_may_be_a_list_of_parts(server):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Score: 9"}]}
    parts = [{"type": "text", "text": "Fine.\nScore"}, {"type": "text", "text": ": 3"}, thinking]
    server.answer = lambda text: said(parts)
    assert scoring.totals(REWARD, ["a"], **server.settings) == [3]


def test_a_server_that_refuses_the_default_temperature_is_asked_without(server):
    server.refuses_temperature = True
    assert scoring.totals(REWARD, **server.settings, judge_concurrency=1) == [1] * 4
    assert ["temperature" in call for call in server.calls] == [True] + [False] * 4
    with pytest.raises(UsageError, match="does not support"):
        scoring.totals(REWARD, **server.settings, judge_kwargs={"temperature": 0})


def test_a_null_field_is_not_sent_before_or_after_a_resume(server, model_folder):
    fields = {"judge_kwargs": '{"temperature": null, "extra": {"seed": null}}'}
    files = {"model": model_folder, "data": "prompts.jsonl", "checkpoint_every": 1}
    Path("prompts.jsonl").write_text('{"prompt": "a"}')
    tiny.train("run", reward=REWARD, steps=1, **files, **fields, **server.settings)
    before = len(server.calls)
    afterword.train(out="run", resume=True, steps=2)
    assert 0 < before < len(server.calls)
    assert all("temperature" not in x and x["extra"] == {"seed": None} for x in server.calls)


@pytest.fixture
def openai_variables(monkeypatch):
    """Set what OpenAI's client reads, each to a value that holds the word "private"."""
    monkeypatch.delenv("AFTERWORD_JUDGE_API_KEY")
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", f"private-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private-team\nUser-Agent: private-agent")


@pytest.mark.usefixtures("openai_variables")
def test_another_server_gets_its_own_key_and_nothing_of_openais(server, monkeypatch):
    scoring.totals(REWARD, ["a"], **server.settings)
    monkeypatch.setenv("AFTERWORD_JUDGE_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer private")
    scoring.totals(REWARD, ["a"], **server.settings)
    assert [call["key"] for call in server.calls] == ["Bearer none", f"Bearer {KEY}"]
    assert "private" not in "".join(server.headers)


@pytest.fixture
def transport(monkeypatch):
    """Answer every request in this process, so that none reaches a socket."""
    requests = []

    async def answer(_, request):
        requests.append(request)
        status = 307 if "moved" in request.url.path else 200
        elsewhere = {"location": "https://other.example/v1"}
        return httpx2.Response(status, headers=elsewhere, json=said("1")[1], request=request)

    monkeypatch.setattr(httpx2.AsyncClient, "_send_single_request", answer)
    return requests


@pytest.mark.usefixtures("openai_variables")
@pytest.mark.parametrize(
    ("url", "is_openai"),
    [
        ("https://api.openai.com/v1", True),
        ("https://EU.api.openai.com:443/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com:8443/v1", False),
        ("https://api.openai.com.other.example/v1", False),
        ("https://notapi.openai.com/v1", False),
        ("https://other.example/api.openai.com/v1", False),
    ],
)
def test_only_openais_own_host_gets_openais_variables(transport, url, is_openai):
    assert scoring.totals(REWARD, ["a"], judge_url=url, judge_model="wise") == [1]
    sent = " ".join(transport[0].headers.values())
    wanted = ["private-API_KEY", "private-ORG_ID", "private-PROJECT_ID", "private-team"]
    assert all(x in sent for x in wanted) if is_openai else "private" not in sent


@pytest.mark.usefixtures("openai_variables")
def test_a_redirect_from_openais_host_is_not_followed(transport):
    with pytest.raises(UsageError, match="redirects"):
        scoring.totals(REWARD, ["a"], judge_url="https://api.openai.com/moved", judge_model="wise")
    assert [request.url.host for request in transport] == ["api.openai.com"]


def test_a_judge_on_this_machine_is_not_reached_through_a_proxy(server, monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.settings["judge_url"].removesuffix("/v1"))
    scoring.totals(REWARD, ["a"], **server.settings)
    assert server.calls[0]["path"] == "/v1/chat/completions"  # a proxy is sent the whole URL


def test_an_error_repeats_no_key_of_the_url_or_the_fields(server):
    other = "q7Lw2xVn9RtB4mZc8KpY"
    server.answer = lambda text: (404, {"error": f"No route {server.calls[-1]['path']}"})
    for changes in (
        {"judge_url": f"{server.settings['judge_url']}/{other}"},
        {"judge_url": f"127.0.0.1/{other}"},
        {"judge_kwargs": {"api_key": other, "n": 2}},
    ):
        with pytest.raises(UsageError) as caught:
            scoring.totals(REWARD, ["a"], **server.settings | changes)
        assert other not in str(caught.value)


def test_afterword_serve_is_a_judge():
    tokenizer = tiny.tokenizer()
    logits = [30.0 * (token == tokenizer.convert_tokens_to_ids("7")) for token in range(29)]
    model = tiny.fixed_logits_model(logits, n_positions=1024)
    with afterword.load(model, tokenizer=tokenizer).serve(api_key=KEY, stop="7") as url:
        assert scoring.totals(REWARD, judge_url=url, judge_model="any") == [7] * 4


@pytest.mark.parametrize(
    ("reward", "changes", "message"),
    [
        (REWARD, {"judge_url": None}, "needs --judge-url"),
        (REWARD, {"judge_model": None}, "--judge-model"),
        (REWARD, {"judge_url": "127.0.0.1/v1"}, "give a base URL"),
        (REWARD, {"judge_url": f"http://me:{KEY}@127.0.0.1/v1"}, "a password"),
        (REWARD, {"judge_kwargs": {"stream": True}}, "stream is set"),
        ("judge:rubrik.txt", {}, "Cannot read the rubric rubrik.txt"),
        ("judge:empty.txt", {}, "is empty"),
        ("judge:typo.txt", {}, "Write {answer}"),
        ("judge:huge.txt", {}, "over 100,000 bytes"),
        ("exact", {}, "judge_url would be ignored"),
    ],
)
def test_mistakes_are_refused_before_any_request(server, reward, changes, message):
    Path("empty.txt").write_text("\n")
    Path("typo.txt").write_text("Does it reach {anwser}?")
    Path("huge.txt").write_text("a" * 100_001)
    with pytest.raises(UsageError, match=message) as caught:
        scoring.totals(reward, **server.settings | changes)
    assert not server.calls and KEY not in str(caught.value)


def test_without_such_a_file_the_name_is_a_function_of_the_module_judge(server, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("judge.py").write_text("def fair(completions): return [5] * len(completions)")
    assert scoring.totals("judge:fair", ["ab"]) == [5]
    Path("fair").write_text("Be fair. Give 0 to 10.")
    assert scoring.totals("judge:fair", ["ab"], **server.settings) == [2]
