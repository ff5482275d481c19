"""Anthropic's protocol through its real client, served and in training."""

import anthropic
import pydantic
import pytest
import tiny
from chats import user
from test_calls import CALL, TOKENIZER, network, script  # noqa: F401
from tool_model import COLOURS, PARAMETERS, ROWS

import afterword

LOCKER = {"name": "locker", "description": "Open a locker.", "input_schema": PARAMETERS}
REMOVE = {"name": "remove", "input_schema": {"type": "object"}}


def connect(url, key="key"):
    # The client then checks each reply and event against its own types.
    return anthropic.Anthropic(
        base_url=url, api_key=key, max_retries=0, _strict_response_validation=True
    )


@pytest.fixture(scope="module")
def client():
    model = afterword.load(network(), tokenizer=TOKENIZER, device="cpu", precision="fp32")
    thinks = {"enable_thinking": True}
    served = model.serve(api_key="key", chat_template_kwargs=thinks)
    with served as url, connect(url.removesuffix("/v1")) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def ask(**body):
        body = {"model": "any", "max_tokens": 400, "messages": [user("Hi")]} | body
        if request.param == "whole":
            return client.messages.create(**body)
        with client.messages.stream(**body) as stream:
            return stream.get_final_message()

    return ask


def test_a_reply_has_thinking_if_asked_then_text_and_calls(ask, script):  # noqa: F811
    script.text = f"Hm é.\n</think>\n\nI will. 🙂\n{CALL}\n{CALL}"
    message = ask(tools=[REMOVE], thinking={"type": "adaptive"})
    thinking, text, first, second = message.content
    assert (thinking.thinking, text.text) == ("Hm é.", "I will. 🙂")
    assert (first.name, first.input) == ("remove", {"path": "logs", "dry_run": "true"})
    assert first.id != second.id and message.stop_reason == "tool_use"
    assert message.usage.output_tokens == len(TOKENIZER.encode(script.text)) + 1
    single = ask(tools=[REMOVE], tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert [block.type for block in single.content] == ["text", "tool_use"]


def test_why_a_reply_ended(ask, script):  # noqa: F811
    script.text = "Lima END"
    off = {"thinking": {"type": "disabled"}}
    replies = [ask(**off | x) for x in ({}, {"stop_sequences": ["x", "END"]}, {"max_tokens": 2})]
    assert [(x.content[0].text, x.stop_reason, x.stop_sequence) for x in replies] == [
        ("Lima END", "end_turn", None),
        ("Lima", "stop_sequence", "END"),
        ("Li", "max_tokens", None),
    ]


def test_blocks_reach_the_template(ask, script):  # noqa: F811
    use = {"type": "tool_use", "id": "a", "name": "remove", "input": {"path": "logs"}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True}
    result["content"] = [{"type": "text", "text": "Locked."}]
    messages = [user("Hi"), {"role": "assistant", "content": [use]}]
    messages.append(user([result, {"type": "text", "text": "Again."}]))
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    assert ask(messages=messages, system=system, tools=[REMOVE]).content[0].text == ""
    parts = ["Be brief.", "<parameter=path>\nlogs", "<tool_response>\nError: Locked.", "Again."]
    places = list(map(script.prompts[0].index, parts))
    assert places == sorted(places)


def test_typed_output_follows_thinking_that_its_budget_ends(client):
    class Verdict(pydantic.BaseModel):
        is_true: bool

    message = client.messages.parse(
        model="any",
        max_tokens=300,
        messages=[user("Hi")],
        output_format=Verdict,
        thinking={"type": "enabled", "budget_tokens": 3},
        extra_body={"seed": 0, "logit_bias": {TOKENIZER.convert_tokens_to_ids("a"): 100}},
    )
    assert message.content[0].thinking == "aaa" and isinstance(message.parsed_output, Verdict)


def test_either_header_carries_the_key_and_errors_have_anthropics_shape(client, ask):
    other = client.with_options(api_key="other")
    asked = {"model": "any", "max_tokens": 1, "messages": [user("Hi")]}
    with pytest.raises(anthropic.AuthenticationError) as raised:
        other.messages.create(**asked)
    assert raised.value.body["error"]["type"] == "authentication_error"
    for header in ({"X-Api-Key": "key"}, {"Authorization": "Bearer key"}):
        assert other.messages.create(**asked, extra_headers=header).stop_reason
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    refused = {
        "is not a picture": {"messages": [user([image])]},
        "web_search": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        "container": {"container": "a"},
        "not among tools": {"tools": [REMOVE], "tool_choice": {"type": "tool", "name": "b"}},
    }
    for cause, body in refused.items():
        with pytest.raises(anthropic.BadRequestError, match=cause):
            ask(**body)


def test_an_agent_with_a_tool_and_streaming_trains(tool_model_folder, train):
    colours = iter(COLOURS)  # so that the rollouts differ

    def agent(base_url, api_key, prompt):
        colour = next(colours)
        asked = {"model": "any", "max_tokens": 1024, "tools": [LOCKER]}
        messages = [user(prompt)]
        with connect(base_url, api_key) as client:
            with client.messages.stream(**asked, messages=messages) as stream:
                (use,) = stream.get_final_message().content
            result = {"type": "tool_result", "tool_use_id": use.id, "content": colour}
            messages += [{"role": "assistant", "content": [use]}, user([result])]
            with client.messages.stream(**asked, messages=messages) as stream:
                return float("".join(stream.text_stream) == colour)

    sizes = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 40}
    ranks = {"reward": lambda completions: list(range(len(completions)))}
    run = train(agent=agent, model=tool_model_folder, data=ROWS, temperature=0.5, **sizes | ranks)
    (step,) = tiny.lines(run.folder / "metrics.jsonl")
    assert (step["rewards/agent"], step["turns/mean"], step["turns/forked"]) == (1, 2, 0)
    assert step["mismatch/max"] < 1e-4 and run.watch.gradients[0].norm() > 0
