"""What only `serve` does, through the openai client: live streams, masks, choices, log-probs."""

import json
import threading
from collections import defaultdict

import jsonschema
import openai
import pytest
import torch
from chats import user
from schemas import DIGIT, SCHEMAS, record
from test_calls import TOKENIZER, network

import afterword
from afterword.sampling import runner

NETWORK = network()
ASKED = {"model": "any", "messages": [user("Hi")], "max_tokens": 30, "seed": 0}


def biased(text, bias=8):
    """Make the bytes of a text likely, in any order."""
    return dict.fromkeys(TOKENIZER.encode(text, add_special_tokens=False), bias)


@pytest.fixture(scope="module")
def client():
    model = afterword.load(network(), tokenizer=TOKENIZER, device="cpu", precision="fp32")
    served = model.serve(chat_template_kwargs={"enable_thinking": False})
    with served as url, openai.OpenAI(base_url=url, api_key="any", max_retries=0) as client:
        yield client


@pytest.fixture
def gate(monkeypatch):
    """The sampler takes a step only when this is released. It also keeps the `scheduler`."""
    gate, step = threading.Semaphore(0), runner.Runner.step
    gate.is_open = False

    def gated(self, *arguments):
        gate.scheduler = self.scheduler
        assert gate.is_open or gate.acquire(timeout=20)
        step(self, *arguments)

    monkeypatch.setattr(runner.Runner, "step", gated)
    yield gate
    gate.is_open = True
    gate.release()


@pytest.mark.parametrize("thinks", [False, True])
def test_a_chats_pieces_join_to_its_whole_reply(client, thinks):
    asked = ASKED | {"n": 8, "stop": ["éa", "  "], "logit_bias": biased("é a</think>")}
    asked |= {"logprobs": True, "top_logprobs": 1}
    asked |= {"extra_body": {"chat_template_kwargs": {"enable_thinking": thinks}}}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked) as stream:
        for _ in stream:
            pass
        joined = stream.current_completion_snapshot

    def seen(choice):
        tokens = [x.bytes for x in choice.logprobs.content]
        reasoning = getattr(choice.message, "reasoning_content", "")
        return choice.index, reasoning, choice.message.content, choice.finish_reason, tokens

    assert sorted(map(seen, joined.choices)) == list(map(seen, whole.choices))
    assert {x.finish_reason for x in whole.choices} == {"stop", "length"}
    assert any("é" in x.message.content for x in whole.choices)
    assert any(seen(x)[1] for x in whole.choices) == thinks


def test_a_responses_events_join_to_its_items(client):
    extra = {"seed": 1, "logit_bias": biased("ab</think>", 10)}
    extra["chat_template_kwargs"] = {"enable_thinking": True}
    asked = {"model": "any", "input": "Hi", "max_output_tokens": 30, "extra_body": extra}
    whole, deltas = client.responses.create(**asked, top_logprobs=1), defaultdict(str)
    with client.responses.stream(**asked) as stream:
        for event in stream:
            deltas[event.type] += getattr(event, "delta", "")
    reasoning, message = whole.output
    assert deltas["response.reasoning_text.delta"] == reasoning.content[0].text
    assert deltas["response.output_text.delta"] == whole.output_text != ""
    assert len(message.content[0].logprobs) == whole.usage.output_tokens


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of this route
def test_completions_continue_texts_or_ids_as_they_are(client):
    asked = {"model": "any", "max_tokens": 12, "seed": 0, "n": 3, "logit_bias": biased("é a")}
    asked |= {"stop": " a", "prompt": ["One", "Two"]}
    whole, texts = client.completions.create(**asked, logprobs=0), defaultdict(str)
    for chunk in client.completions.create(**asked, stream=True, echo=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    for choice, prompt in zip(whole.choices, ["One"] * 3 + ["Two"] * 3, strict=True):
        assert texts[choice.index] == prompt + choice.text and " a" not in choice.text
        assert ("".join(choice.logprobs.tokens).endswith(" a")) == (choice.finish_reason == "stop")
    ids = TOKENIZER.encode("One", add_special_tokens=False)
    by_ids = client.completions.create(**asked | {"prompt": ids})
    assert [x.text for x in by_ids.choices] == [x.text for x in whole.choices[:3]]
    assert whole.usage.prompt_tokens == 6 and len({x.text for x in whole.choices}) > 3
    refused = {"suffix": "a", "best_of": 9, "prompt": [10**6], "n": 128}
    for name, value in refused.items():
        with pytest.raises(openai.BadRequestError, match="choices" if name == "n" else name):
            client.completions.create(**asked | {name: value})


def test_logprobs_are_the_models_own_whatever_the_call_does_to_them(client):
    asked = {"max_tokens": 5, "temperature": 3, "logit_bias": biased("é", 100), "top_logprobs": 3}
    (choice,) = client.chat.completions.create(**ASKED | asked, logprobs=True).choices
    prompt = TOKENIZER.apply_chat_template(
        [user("Hi")], add_generation_prompt=True, enable_thinking=False
    )["input_ids"]
    by_byte = dict(zip("é".encode(), biased("é"), strict=True))
    drawn = [by_byte[x.bytes[0]] for x in choice.logprobs.content]
    with torch.no_grad():
        rows = NETWORK(torch.tensor([prompt + drawn])).logits[0, -6:-1].log_softmax(-1)
    for listed, token, row in zip(choice.logprobs.content, drawn, rows, strict=True):
        found = [listed.logprob, *(x.logprob for x in listed.top_logprobs)]
        assert found == pytest.approx([row[token].item(), *row.topk(3).values.tolist()], abs=1e-4)


def test_a_piece_comes_as_it_is_drawn_and_a_client_that_leaves_frees_its_slot(client, gate):
    asked = ASKED | {"max_tokens": 3000, "logit_bias": biased("a", 100)}
    with client.chat.completions.create(**asked, stream=True) as stream:
        gate.release()
        assert next(stream).choices[0].delta.content == "a"
        (sequence,) = gate.scheduler.running
        is_done = threading.Event()
        sequence.future.add_done_callback(lambda _: is_done.set())
    assert is_done.wait(20) and sequence.future.cancelled()
    gate.is_open = True
    gate.release()
    client.chat.completions.create(**ASKED | {"max_tokens": 1})
    assert len(sequence.response) <= 2 and not gate.scheduler.running


def test_a_failure_within_a_stream_reaches_the_client(client, monkeypatch):
    monkeypatch.setattr(runner, "draw_next", lambda *_: 1 / 0)
    with pytest.raises(openai.APIError, match="given up"):
        list(client.chat.completions.create(**ASKED, stream=True))


def test_schemas_and_strict_tools_are_enforced_on_a_model_that_knows_no_json(client):
    def messages(**asked):
        sizes = {"n": 4, "max_tokens": 300, "logit_bias": biased('"}', 3)}
        return [x.message for x in client.chat.completions.create(**ASKED | sizes | asked).choices]

    schema = SCHEMAS["Order some fruit."]
    form = {"type": "json_schema", "json_schema": {"name": "order", "schema": schema}}
    for message in messages(response_format=form):
        jsonschema.validate(json.loads(message.content), schema)
    closing = {"response_format": {"type": "json_object"}, "logit_bias": biased("}", 100)}
    assert [json.loads(x.content) for x in messages(**closing)] == [{}] * 4
    function = {"name": "order", "parameters": schema, "strict": True}
    asked = {"tools": [{"type": "function", "function": function}], "parallel_tool_calls": False}
    for way in ({"tool_choice": "required"}, {"logit_bias": biased("<tool_call>", 100)}):
        for message in messages(**asked | way):
            (call,) = message.tool_calls
            jsonschema.validate(json.loads(call.function.arguments), schema)
    form["json_schema"]["schema"] = record(a=DIGIT | {"minimum": 10})
    with pytest.raises(openai.BadRequestError, match="Unsatisfiable"):
        messages(response_format=form, stream=True)
