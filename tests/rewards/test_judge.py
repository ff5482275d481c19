"""The reward judge:RUBRIC_FILE, against a mock server on loopback and against `afterword serve`."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import scoring
import tiny
from hypothesis import given
from hypothesis import strategies as st

import afterword
from afterword import UsageError
from afterword.data.table import Table
from afterword.rewards import judge as judge_module
from afterword.rewards.reward import Batch
from afterword.rewards.rubric import Rubric, read_verdict

KEY = "sk-test-0123456789abcdef"
REWARD = "judge:rubric.txt"


def said(text, finish="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": finish}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.calls.append(body | {"key": self.headers["authorization"], "path": self.path})
        status, reply = self.server.answer(json.loads(body["messages"][1]["content"])["completion"])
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
    Path("rubric.txt").write_text("Is {completion} long? Reply as in {}.")


@pytest.fixture
def server():
    """A judge that gives a completion its length, unless a test sets `answer`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.calls, mock.answer = [], lambda text: said(f"Fine.\nScore: {len(text)}")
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


def test_passing_faults_are_retried_and_lasting_ones_abstain(server, caplog):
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
    batch = Batch([scoring.completion(table, 0, "ab")])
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
        ("judge:huge.txt", {}, "over 100,000 bytes"),
        ("exact", {}, "judge_url would be ignored"),
    ],
)
def test_mistakes_are_refused_before_any_request(server, reward, changes, message):
    Path("empty.txt").write_text("\n")
    Path("huge.txt").write_text("a" * 100_001)
    with pytest.raises(UsageError, match=message) as caught:
        scoring.totals(reward, **server.settings | changes)
    assert not server.calls and KEY not in str(caught.value)


def test_without_such_a_file_the_name_is_a_function_of_the_module_judge(server, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("judge.py").write_text("def fair(completions): return [5] * len(completions)")
    assert scoring.totals("judge:fair", ["ab"]) == [5]
    Path("fair").write_text("Be fair.")
    assert scoring.totals("judge:fair", ["ab"], **server.settings) == [2]
