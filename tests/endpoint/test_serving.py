"""The protocol, through the real client, on a served model."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pydantic
import pytest
import tiny
from chats import user
from hypothesis import given, settings
from hypothesis import strategies as st
from tool_model import LOCKER, QUESTION, TOOLS

import afterword
from afterword.chat.limits import MAX_BODY_BYTES
from afterword.endpoint.anthropic_messages import AnthropicMessage
from afterword.endpoint.chat_completions import ChatCompletion
from afterword.endpoint.completions import Completion
from afterword.endpoint.responses import Response

ASKED = {"model": "any", "messages": [user(QUESTION)], "tools": TOOLS}
BODIES = {
    "/chat/completions": ChatCompletion,
    "/responses": Response,
    "/messages": AnthropicMessage,
    "/completions": Completion,
}
FLAT_TOOLS = [{"type": "function", **LOCKER}]


@pytest.fixture(scope="module")
def client(tool_model_folder):
    model = afterword.load(tool_model_folder, precision="fp32", device="cpu")
    served = model.serve(temperature=0, max_new_tokens=40, api_key="key")
    with served as url, openai.OpenAI(base_url=url, api_key="key", max_retries=0) as client:
        yield client


def post(url, body, path="/chat/completions", **headers):
    address = urlsplit(str(url))
    connection = http.client.HTTPConnection(address.hostname, address.port, timeout=20)
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("POST", f"/v1{path}", body, {"Authorization": "Bearer key"} | headers)
    response = connection.getresponse()
    result = response.status, response.read()
    connection.close()
    return result


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions_call_a_tool_and_read_its_result(client, stream):
    def complete(**body):
        if not stream:
            return client.chat.completions.create(**body)
        strict = [{"type": "function", "function": LOCKER | {"strict": True}}]
        options = {"tools": strict, "stream_options": {"include_usage": True}}
        with client.chat.completions.stream(**body | options) as events:
            return events.get_final_completion()

    (choice,) = complete(**ASKED).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "locker")
    assert json.loads(call.function.arguments) == {"number": 7}
    result = {"role": "tool", "tool_call_id": call.id, "content": "blue"}
    last = complete(**ASKED | {"messages": [user(QUESTION), choice.message, result]})
    assert (last.choices[0].message.content, last.choices[0].finish_reason) == ("blue", "stop")
    assert last.usage.completion_tokens == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
def test_responses_call_a_tool_and_read_its_result(client, stream, by_id):
    def respond(**body):
        if not stream:
            return client.responses.create(model="any", tools=FLAT_TOOLS, **body)
        with client.responses.stream(model="any", tools=FLAT_TOOLS, **body) as events:
            return events.get_final_response()

    first = respond(input=QUESTION)
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "red"}
    if by_id:
        last = respond(input=[result], previous_response_id=first.id)
    else:
        last = respond(input=[user(QUESTION), call, result])
    assert (last.output_text, last.status) == ("red", "completed")
    openai.types.responses.Response.model_validate(last.to_dict(warnings=False))


def test_stop_limits_and_tool_choice(client):
    def choice(**body):
        return client.chat.completions.create(**ASKED | body).choices[0]

    stopped = choice(stop='"locker')
    assert (stopped.message.content, stopped.finish_reason) == ('<tool_call>\n{"name":', "stop")
    assert choice(max_tokens=2).finish_reason == "length"
    assert client.responses.create(model="", input="Hi", max_output_tokens=1).status == "incomplete"
    assert not choice(tool_choice="none").message.tool_calls
    named = {"type": "function", "function": {"name": "locker"}}
    forced = choice(tool_choice=named, max_tokens=1).message.content
    assert forced.startswith('<tool_call>\n{"name": "locker"')
    assert choice(tool_choice="required").message.tool_calls[0].function.name == "locker"


def test_a_seed_repeats_a_sample_and_calls_at_once_get_their_own_replies(client):
    def text(seed):
        body = {"temperature": 2, "max_tokens": 6, "seed": seed, "tools": []}
        return client.chat.completions.create(**ASKED | body).choices[0].message.content

    alone = list(map(text, range(8)))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(text, range(8))) == alone and len(set(alone)) > 4
    assert len({text(None) for _ in range(4)}) > 1


def test_typed_output_puts_its_schema_in_the_system_message():
    class Colour(pydantic.BaseModel):
        name: str

    form = {"type": "json_schema", "name": "Colour", "schema": Colour.model_json_schema()}
    chat = ChatCompletion(
        messages=[{"role": "developer", "content": "Be brief."}, user("Hi")],
        response_format={"type": "json_schema", "json_schema": form},
    ).call({})
    assert chat == Response(input="Hi", instructions="Be brief.", text={"format": form}).call({})
    system, _ = chat.messages
    assert system["role"] == "system" and system["content"].startswith("Be brief.")
    assert system["content"].endswith(json.dumps(form["schema"]))


IMAGE = user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"[]", "JSON object"),
        (b"[" * 100_000, "recursion"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "not valid JSON"),
        ({}, "messages: Field required"),
        ({"messages": []}, "at least 1"),
        ({"messages": [{"role": "king"}]}, "messages.0.role"),
        ({"messages": [IMAGE]}, "is not a picture"),
        (ASKED | {"n": 129}, "less than or equal to 128"),
        (ASKED | {"top_logprobs": 2}, "needs logprobs"),
        (ASKED | {"min_tokens": 2}, "min_tokens is not supported"),
        (ASKED | {"add_generation_prompt": False}, "add_generation_prompt is not"),
        (ASKED | {"max_tokens": 0}, "max_tokens"),
        (ASKED | {"tools": [{"type": "web_search"}]}, "web_search"),
        (ASKED | {"tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"messages": [user("x " * 4096)]}, "context_length_exceeded"),
        ({"messages": [user("x" * 2**21)]}, "context_length_exceeded"),
        ({"input": [user([{"type": "input_image", "image_url": "data:,"}])]}, "PNG, JPEG"),
        ({"input": "Hi", "previous_response_id": "resp_1"}, "previous_response_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_with_its_cause(client, body, cause):
    path = "/responses" if isinstance(body, dict) and "input" in body else "/chat/completions"
    status, content = post(client.base_url, body, path)
    assert status == 400 and cause in str(json.loads(content)["error"])


_WORDS = """role content type text name arguments function tool_calls call_id output schema user
assistant tool function_call function_call_output reasoning json_schema parameters format tool_use
tool_result input_schema any enabled"""
_WORD = st.sampled_from(_WORDS.split())
_JSON = st.recursive(
    st.none() | st.integers(-1, 3) | _WORD,
    lambda x: st.lists(x, max_size=2) | st.dictionaries(_WORD, x, max_size=3),
)
_FIELDS = sorted({x for body in BODIES.values() for x in body.model_fields})


@settings(max_examples=50)
@given(st.dictionaries(st.sampled_from(_FIELDS), _JSON, max_size=1), _JSON, _WORD, _WORD)
def test_no_body_is_an_internal_error(client, fields, value, key, role):
    messages = [user("Hi"), {"role": role, "content": "a", key: value}]
    body = {"messages": messages, "input": messages, "max_tokens": 1, "max_output_tokens": 1}
    for path in BODIES:
        own = {"prompt": "Hi"} if path == "/completions" else {}
        assert post(client.base_url, body | own | fields, path)[0] in (200, 400)


def test_keys_sizes_and_paths(client, tool_model_folder):
    assert [model.id for model in client.models.list()] == [tool_model_folder]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").chat.completions.create(**ASKED)
    with pytest.raises(openai.NotFoundError, match="/v1/responses"):
        client.embeddings.create(model="any", input="Hi")
    # No body follows, so a server that waited for one would time out.
    status, content = post(client.base_url, None, **{"Content-Length": MAX_BODY_BYTES + 1})
    assert status == 413 and b"33,554,432" in content
    assert post(client.base_url, iter([b" " * MAX_BODY_BYTES, b"{"]))[0] == 413


def test_a_loaded_model_generates_as_generate_does(model_folder):
    model, settings = afterword.load(model_folder), {"max_new_tokens": 5, "samples": 2, "seed": 3}
    expected = afterword.generate(model=model_folder, prompt="ab", **settings)
    assert model.generate("ab", **settings) == expected
    with model.serve() as url:
        assert post(url, {"messages": [user("ab")]})[0] == 200
        assert post(url, {"messages": [user("ab")]}, Origin="null")[0] == 401
        with pytest.raises(afterword.UsageError, match="being served"):
            model.generate("ab")
    assert model.generate("ab", **settings) == expected
    with pytest.raises(afterword.UsageError, match="precision would be ignored"):
        model.generate("ab", precision="bf16")


def test_an_ilql_run_is_served_with_its_guidance():
    model, texts = afterword.load(tiny.FIXTURES / "version-1" / "ilql"), []
    for guidance in (0, 1e6):
        settings = {"guidance": guidance, "temperature": 0, "max_new_tokens": 8}
        with model.serve(**settings) as url:
            (choice,) = json.loads(post(url, {"messages": [user("ab")]})[1])["choices"]
        (expected,) = model.generate([user("ab")], **settings)
        assert choice["message"]["content"] == expected["completion"].strip()
        texts.append(expected["completion"])
    assert texts[0] != texts[1]


def test_a_model_without_a_template_continues_the_text():
    tokenizer, settings = tiny.tokenizer(template=None), {"temperature": 0, "max_new_tokens": 5}
    model = afterword.load(tiny.model(), tokenizer=tokenizer)
    with model.serve(**settings) as url:
        (choice,) = json.loads(post(url, {"messages": [user("ab")]})[1])["choices"]
    assert choice["message"]["content"] == model.generate("ab", **settings)[0]["completion"].strip()
    assert tokenizer.chat_template is None


def test_another_host_demands_a_key(cli, model_folder, monkeypatch):
    monkeypatch.delenv("AFTERWORD_API_KEY", raising=False)
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("It listened."))
    status, _, err = cli("serve", "--model", model_folder, "--host", "0.0.0.0")
    assert status == 2 and "--api-key" in err
