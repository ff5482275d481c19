"""What a call asks for is obeyed, and harms no other: in serving, in agents and with tools."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import chats
import httpx2
import pytest
from chats import call, user
from transformers.utils import get_json_schema

import afterword
from afterword.chat.codec import Codec
from afterword.sampling import runner

END = "<|im_end|>"
TOKENIZER = chats.tokenizer("qwen3_5_think", END)
# Without the template's long instructions on the form of a call, prompts are quick to read.
TOKENIZER.chat_template = "".join(
    line for line in TOKENIZER.chat_template.splitlines(True) if "<IMPORTANT>" not in line
)
TOKENIZER.add_tokens(["<tool_call>", "</tool_call>", "<function=", "</function>", "</parameter>"])
HTTP = httpx2.Client(trust_env=False, timeout=30)
REMOVED = []


def remove(path: str, dry_run: bool = False):
    """Remove.

    Args:
        path: Where.
        dry_run: Or not.
    """
    REMOVED.append((path, dry_run))


def network(**options):
    return chats.model(TOKENIZER, num_hidden_layers=1, head_dim=32, **options)


def function(name):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}


TOOLS = [get_json_schema(remove)]
CALL = (
    "<tool_call>\n<function=remove>\n<parameter=path>\nlogs\n</parameter>\n"
    "<parameter=dry_run>\ntrue\n</parameter>\n</function>\n</tool_call>"
)
SAID = f"Hm.\n</think>\n\n{CALL}"
CUT = len(TOKENIZER.encode(SAID[: SAID.index("true")], add_special_tokens=False))


@pytest.fixture
def script(monkeypatch):
    """Have every model say `text` and end its turn. `prompts` are those that it was given."""
    script = SimpleNamespace(text="", prompts=[])

    def draw_next(sequences, *_):
        ids = TOKENIZER.encode(script.text + END, add_special_tokens=False)
        for x in sequences:
            script.prompts += [] if x.response else [TOKENIZER.decode(x.ids)]
            for own in (x.ids, x.response):
                own.append(ids[len(x.versions)])
            for own in (x.logprobs, x.entropies, x.versions):
                own.append(0)

    monkeypatch.setattr(runner, "draw_next", draw_next)
    return script


@pytest.fixture(scope="module")
def url():
    large = network(max_position_embeddings=2**17)
    model = afterword.load(large, tokenizer=TOKENIZER, device="cpu", precision="fp32")
    with model.serve(chat_template_kwargs={"enable_thinking": True}) as url:
        yield url


def post(url, route="chat/completions", key="any", headers=(), **body):
    asked = {"input": "Hi"} if route == "responses" else {"messages": [user("Hi")]}
    headers = {"authorization": f"Bearer {key}", **dict(headers)}
    return HTTP.post(f"{url}/{route}", json=asked | body, headers=headers)


def choice(url, **body):
    (only,) = post(url, **body).raise_for_status().json()["choices"]
    return SimpleNamespace(**{"tool_calls": []} | only["message"], finish=only["finish_reason"])


def evaluate(**settings):
    model = {"model": network(), "tokenizer": TOKENIZER, "device": "cpu"}
    return afterword.evaluate(**model, data=["Hi"], **{"max_new_tokens": 200} | settings)


@pytest.fixture(params=["served", "in a rollout"])
def within(request):
    """Run a function of a base URL and a key, against `serve` or as an agent."""
    if request.param == "served":
        return lambda use: use(request.getfixturevalue("url"), "any")

    def as_agent(use):
        results = []

        def agent(base_url, api_key):
            results.append(use(base_url, api_key))
            return 1

        evaluate(agent=agent, chat_template_kwargs={"enable_thinking": True})
        return results[0]

    return as_agent


def test_a_call_that_the_token_limit_cuts_is_text_that_ends_as_length(script, within):
    script.text = SAID
    cut, response, whole = within(
        lambda url, key: (
            choice(url, key=key, tools=TOOLS, max_tokens=CUT),
            post(url, "responses", key, tools=TOOLS, max_output_tokens=CUT).json(),
            choice(url, key=key, tools=TOOLS),
        )
    )
    assert (cut.tool_calls, cut.finish) == ([], "length")
    assert [x["type"] for x in response["output"]] == ["reasoning", "message"]
    assert response["status"] == "incomplete"
    arguments = json.loads(whole.tool_calls[0]["function"]["arguments"])
    assert (arguments, whole.finish) == ({"path": "logs", "dry_run": True}, "tool_calls")


def test_a_tool_does_not_run_on_a_call_that_the_token_limit_cuts(script, tmp_path):
    script.text, task = SAID, {"tools": [remove], "chat": True, "reward": "regex:a"}
    REMOVED.clear()
    evaluate(**task, max_new_tokens=CUT, save_samples=tmp_path / "samples.jsonl")
    assert not REMOVED and len(script.prompts) == 1
    assert json.loads((tmp_path / "samples.jsonl").read_text())["finish"] == "length"
    evaluate(**task, max_turns=2)
    assert REMOVED == [("logs", True)]


def test_a_required_call_names_only_a_tool_that_was_offered(script, within):
    script.text = "SELECT COUNT(*) FROM emp>\n</function>\n</tool_call>"
    asked = {"tool_choice": "required", "tools": [*TOOLS, function("count")]}
    assert not within(lambda url, key: choice(url, key=key, **asked)).tool_calls
    script.text = "</function>\n</tool_call>"
    only = within(lambda url, key: choice(url, key=key, tool_choice="required", tools=TOOLS))
    assert [x["function"]["name"] for x in only.tool_calls] == ["remove"]


def test_a_served_model_that_must_call_a_tool_draws_one_of_the_names(url):
    asked = {"tool_choice": "required", "tools": list(map(function, ["add", "adder", "sum"]))}
    texts = [
        choice(url, **asked, max_tokens=7, temperature=99, seed=seed).content for seed in range(12)
    ]
    names = {text.removeprefix("<tool_call>\n<function=").partition(">")[0] for text in texts}
    assert names == {"add", "adder", "sum"}


def test_without_parallel_calls_a_reply_ends_with_its_first(script, url):
    script.text = f"A </tool_call> first.\n</think>\n\n{CALL}\n{CALL}"
    assert len(choice(url, tools=TOOLS, max_tokens=400).tool_calls) == 2
    single = choice(url, tools=TOOLS, max_tokens=400, parallel_tool_calls=False)
    assert (len(single.tool_calls), single.finish) == (1, "tool_calls")


def test_stop_strings_apply_after_the_thinking(script, within):
    script.text = "I write END last.\n</think>\n\nLima END\nor Quito"
    stopped, line, response = within(
        lambda url, key: (
            choice(url, key=key, stop=["END"]),
            choice(url, key=key, stop="\n"),
            post(url, "responses", key, stop=["END"]).json(),
        )
    )
    assert (stopped.reasoning_content, stopped.content) == ("I write END last.", "Lima")
    assert (stopped.finish, line.content) == ("stop", "Lima END")
    assert response["output"][1]["content"][0]["text"] == "Lima"
    assert response["usage"]["output_tokens"] == len("I write END last.\n") + 1 + len(
        "\n\nLima END"
    )


def test_stop_strings_wait_for_thinking_that_the_model_opens(script, url):
    script.text = "<think>I write END last.</think>Lima END or Quito"
    arguments = {"chat_template_kwargs": {"enable_thinking": False}}
    assert choice(url, stop=["END"], **arguments).content == "Lima"


def test_a_calls_template_arguments_win_over_the_flag(script, within):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    asked = [("chat/completions", {}), ("chat/completions", off), ("responses", off)]
    asked += [("responses", {"reasoning": {"effort": "none"}})]
    within(lambda url, key: [post(url, route, key, **body) for route, body in asked])
    assert [x.endswith("</think>\n\n") for x in script.prompts] == [False, True, True, True]


def test_a_system_prompt_is_added_to_chats_that_have_none(script):
    model = afterword.load(network(), tokenizer=TOKENIZER, device="cpu")
    with model.serve(system_prompt="In French.") as url:
        post(url)
        post(url, response_format={"type": "json_object"})
        post(url, "responses", instructions="In Dutch.")
    plain, typed, own = script.prompts
    assert "system\nIn French.<" in plain and "system\nIn French.\n\nAnswer with" in typed
    assert "In Dutch." in own and "French" not in own


def test_extreme_ways_to_draw_harm_no_other_call(url):
    greedy = [{"temperature": 0}, {"top_p": 1e-46}, {"temperature": 1e-320}, {"top_k": 1}]
    greedy += [{"min_p": 1}]
    others = [{"temperature": 1e308}, {"top_k": 10**30}, {"seed": 10**300}, *[{"seed": 1}] * 4]
    others += [{"temperature": 1e308, "top_p": 1e-46, "min_p": 1e-300, "repetition_penalty": 100}]
    with ThreadPoolExecutor(13) as pool:
        texts = pool.map(lambda x: choice(url, max_tokens=8, **x), greedy + others)
    first, *rest = texts
    assert rest[:4] == [first] * 4 and rest[-2] != first


def test_biases_and_penalties_are_obeyed(url):
    a, b = map(str, TOKENIZER.convert_tokens_to_ids(["a", "b"]))

    def text(**body):
        asked = {"temperature": 0, "max_tokens": 12, "logit_bias": {a: 100, b: 90}}
        return choice(url, **asked | body).reasoning_content

    assert text() == "a" * 12
    assert text(frequency_penalty=2).startswith("aa") and "b" in text(frequency_penalty=2)


def test_a_failure_of_the_model_or_the_server_is_a_500_and_serving_goes_on(url, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("The device is lost.")

    for name in (
        "sampling.runner.draw_next",
        "sampling.runner.BlockPool",
        "chat.builder.TurnReply",
    ):
        with monkeypatch.context() as patch:
            patch.setattr(f"afterword.{name}", fail)
            response = post(url, max_tokens=1)
        assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert post(url, max_tokens=1).status_code == 200


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def described(text):
    return [{"type": "function", "function": {"name": "a", "description": text}}]


REFUSED = {
    "a long description": ({"tools": described("a b " * 750_000)}, "context_length_exceeded"),
    "a long key": ({"tools": [function("a" * 3_000_000)]}, "context_length_exceeded"),
    "long arguments": ({"messages": [user("a"), call({"a": "b" * 3_000_000}), user("c")]}, "cont"),
    "many messages": ({"messages": [user("")] * 50_000}, "the most is 2,048"),
    "many items": ({"route": "responses", "input": [user("")] * 50_000}, "the most is 2,048"),
    "many tools": ({"tools": [function("a")] * 1025}, "at most 1024"),
    "many parts": ({"messages": [user([{"text": ""}] * 200_000)]}, "over 200,000 values"),
    "many stops": ({"stop": ["a"] * 17}, "at most 16"),
    "a long stop": ({"stop": "a" * 257}, "at most 256"),
    "a deep schema": ({"tools": [{"name": "a", "parameters": nested(70)}]}, "over 64 levels"),
    "deep arguments": ({"messages": [user("a"), call(json.dumps(nested(700)))]}, "over 64 levels"),
    "a template": ({"chat_template_kwargs": {"chat_template": "a"}}, "cannot set chat_template"),
    "a grammar": ({"guided_regex": "a+"}, "guided_regex is not supported"),
    "a bias of no token": ({"logit_bias": {"99999": 1}}, "not a token"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_call_past_a_limit_is_refused_before_it_is_encoded(url, monkeypatch, case):
    encode, (body, cause) = Codec.encode, REFUSED[case]

    def encode_short(self, texts):
        assert sum(map(len, texts)) < 100_000
        return encode(self, texts)

    monkeypatch.setattr(Codec, "encode", encode_short)
    response = post(url, max_tokens=1, **body)
    assert response.status_code == 400 and cause in response.text


def test_a_call_that_is_slow_to_encode_holds_up_no_other(within, monkeypatch):
    encode, has_begun, may_end = Codec.encode, threading.Event(), threading.Event()
    waits = []

    def encode_slowly(self, texts):
        if "slow" in texts[0]:
            has_begun.set()
            waits.append(may_end.wait(5))
        return encode(self, texts)

    def use(url, key):
        with ThreadPoolExecutor(1) as pool:
            slow = pool.submit(post, url, key=key, messages=[user("slow")], max_tokens=1)
            has_begun.wait(5)
            HTTP.get(f"{url}/models", headers={"authorization": f"Bearer {key}"})
            may_end.set()
        return slow.result().status_code

    monkeypatch.setattr(Codec, "encode", encode_slowly)
    assert within(use) == 200 and waits == [True]


def test_with_no_key_a_foreign_host_or_origin_is_refused(url):
    def status(**headers):
        return post(url, headers=headers, max_tokens=1).status_code

    for host in ("other.example", "localhost.other.example:80", "127.0.0.1@other.example"):
        assert status(host=host) == 403
        assert HTTP.get(f"{url}/models", headers={"host": host}).status_code == 403
    assert {status(host=host) for host in ("localhost:8000", "[::1]:80", "127.0.0.1")} == {200}
    assert status(origin="http://other.example") == 401


def test_an_agents_endpoint_answers_only_its_rollouts_key():
    statuses = []

    def agent(base_url, api_key):
        for key in ("any", api_key):
            headers = {"host": "other.example"}
            statuses.append(post(base_url, key=key, headers=headers, max_tokens=1).status_code)
        return 1

    evaluate(agent=agent)
    assert statuses == [401, 200]


def test_a_rollout_refuses_what_only_a_server_can_do():
    causes = []

    def agent(base_url, api_key):
        asked = [{"n": 2}, {"logprobs": True}, {"route": "completions", "prompt": "a"}]
        causes.extend(post(base_url, key=api_key, **x).json()["error"]["message"] for x in asked)
        return 1

    evaluate(agent=agent)
    assert ["rollout" in cause for cause in causes] == [True] * 3


def test_an_unknown_field_is_named_once(url, caplog):
    for _ in range(2):
        post(url, max_tokens=1, temprature=0, user="a", model="b").raise_for_status()
    (warning,) = caplog.messages
    assert "'temprature'" in warning
