"""The builder keeps sampled ids, and parses calls, under real chat templates."""

import functools
import json
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import chats
import pytest
from chats import TIDE, call, reply, user

from afterword.chat.builder import TurnBuilder
from afterword.chat.codec import Codec
from afterword.chat.messages import Chat, normalised
from afterword.chat.renderer import Renderer
from afterword.errors import UsageError
from afterword.trajectory import Trajectory

IM_END = ["<|im_end|>"]
FAMILIES = {  # each with the tokens at which its real model stops
    "qwen2_5": IM_END,
    "qwen3": IM_END,
    "qwen3_5_nothink": IM_END,
    "qwen3_5_think": IM_END,
    "glm4moe": ["<|user|>", "<|observation|>"],
    "glm4_7": ["<|user|>", "<|observation|>"],
    "llama3_1": ["<|eot_id|>"],
    "llama3_2": ["<|eot_id|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "smollm2": IM_END,
    "gemma": ["<end_of_turn>"],
}
ASKED = [user("High tide?")]


@functools.cache
def renderer(name):
    tokenizer = chats.tokenizer(name)
    stops = SimpleNamespace(eos_token_id=tokenizer.convert_tokens_to_ids(FAMILIES.get(name, [])))
    return Renderer(Codec(tokenizer, SimpleNamespace(generation_config=stops)))


def chat(messages, **arguments):
    return Chat(normalised(messages, "A test"), {"tools": [TIDE]} | arguments)


def say(builder, context, text, stop=()):
    """Add `text` as if it were sampled. Each token's log-prob is a hash of its context."""
    codec = builder.renderer.codec
    (ids,) = codec.encode([text])
    sample = Trajectory(
        prompt_ids=context.ids,
        response_ids=ids,
        completion=codec.completion(context.ids, ids),
        sampler_logprobs=tuple(hash(context.ids + ids[:n]) for n in range(len(ids))),
    )
    return builder.add(context, sample, stop)


def written(name, messages, message):
    own = renderer(name)
    return own.replies.written(chat([*messages, message]), own.prompt(chat(messages)))


def answered(message, content="Noon."):
    call_id = message.get("tool_calls", [{"id": "abcdefghi"}])[0]["id"]
    return [message, {"role": "tool", "tool_call_id": call_id, "content": content}]


def assert_trained_in_context(trajectory):
    contexts = [
        hash(row.prompt_ids + row.response_ids[:offset])
        for row in trajectory.rows
        for offset in row.action_offsets
    ]
    assert list(trajectory.sampler_logprobs) == contexts


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_are_parsed_and_results_extend_the_row(name):
    builder, messages = TurnBuilder(renderer(name)), list(ASKED)
    for port in ("Hull", "75001"):
        context = builder.context(chat(messages))
        message = say(builder, context, written(name, messages, call({"port": port}))).message
        assert message["content"] == ""
        assert [x["function"] for x in message["tool_calls"]] == [
            {"name": "tide", "arguments": {"port": port}}
        ]
        messages += answered(message)
    context = builder.context(chat(messages))
    decoded = builder.renderer.codec.decode(context.ids)
    whole = builder.renderer.prompt(chat(messages))
    assert decoded.count("Noon.") == 2
    assert decoded.rpartition("75001")[2] == whole.rpartition("75001")[2]
    last = say(builder, context, written(name, messages, reply("At noon.")))
    assert last.message == reply("At noon.")
    trajectory = builder.trajectory()
    assert trajectory.notes == {"turns": 3, "forks": 0, "tool_calls": 2, "tool_failures": 0}
    assert_trained_in_context(trajectory)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("tool", ["", "tide"])
def test_a_required_call_is_begun_in_the_prompt(name, tool):
    builder = TurnBuilder(renderer(name))
    context, text = builder.context(chat(ASKED), tool), written(name, ASKED, call({"port": "Hull"}))
    assert context.opener and text.startswith(context.opener)
    assert ("tide" in context.opener) == bool(tool)
    message = say(builder, context, text.removeprefix(context.opener)).message
    assert message["tool_calls"][0]["function"]["arguments"] == {"port": "Hull"}
    assert builder.context(chat(ASKED + answered(message))).parent


@pytest.mark.parametrize("name", FAMILIES)
def test_a_result_can_answer_a_reply_with_no_valid_call(name):
    builder = TurnBuilder(renderer(name))
    message = say(builder, builder.context(chat(ASKED)), written(name, ASKED, reply("{"))).message
    context = builder.context(chat(ASKED + answered(message, "Malformed.")))
    assert context.parent and "Malformed." in context.text and "zQ7" not in context.text


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "tide", ',
        "[1]",
        '{"arguments": {}}',
        '{"name": "a", "arguments": 3}',
        "[" * 5000,
        '{"name": "a", "arguments": {"b": NaN}}',
        '{"name": "a", "arguments": {"b": "\\ud800"}}',
    ],
    ids=range(7),
)
def test_a_malformed_call_stays_text(body):
    builder, text = TurnBuilder(renderer("qwen2_5")), f"<tool_call>{body}</tool_call>"
    said = say(builder, builder.context(chat(ASKED)), text)
    assert said.error and said.message == reply(text)


def test_a_client_may_rewrite_arguments_and_spaces():
    builder = TurnBuilder(renderer("qwen2_5"))
    text = ' So.\n<tool_call>{"arguments":{"b":2,   "a":1},"name":"tide"}</tool_call><|im_end|>'
    first = say(builder, builder.context(chat(ASKED)), text)
    resent = call(json.dumps({"a": 1, "b": 2})) | {"content": "So.\n"}
    assert builder.context(chat(ASKED + answered(resent))).parent is first
    assert builder.context(chat(ASKED + answered(call({"a": 1, "b": 3})))).parent is None
    assert builder.context(chat(ASKED + answered(resent), tools=[])).parent is None


def test_a_reply_cut_short_gains_an_untrained_ending():
    builder = TurnBuilder(renderer("smollm2"))
    first = say(builder, builder.context(chat(ASKED)), "At noon;", stop=[";"])
    assert first.message == reply("At noon")
    context = builder.context(chat([*ASKED, first.message, user("Sure?")]))
    assert "At noon;<|im_end|>\n<|im_start|>user\nSure?" in context.text
    say(builder, context, "Yes")
    assert builder.renderer.codec.decode(builder.trajectory().action_ids) == "At noon;Yes"


def test_thinking_forks_only_where_the_template_drops_it():
    builder = TurnBuilder(renderer("qwen3"))
    text = "<think>\nHmm.\n</think>\n\n" + written("qwen2_5", ASKED, call({"port": "Hull"}))
    first = say(builder, builder.context(chat(ASKED)), text)
    assert first.message["reasoning_content"] == "Hmm."
    messages = ASKED + answered(first.message)
    second = say(builder, builder.context(chat(messages)), "Noon.<|im_end|>")
    assert second.context.parent is first
    later = builder.context(chat([*messages, second.message, user("Sure?")]))
    assert later.parent is None and "Hmm." not in later.text

    quiet = say(builder, builder.context(chat(ASKED, enable_thinking=False)), "Noon.<|im_end|>")
    again = chat([*ASKED, quiet.message, user("Sure?")], enable_thinking=False)
    assert builder.context(again).parent is quiet


@pytest.mark.parametrize("seed", range(5))
def test_branches_retries_and_rewrites_train_each_token_once(seed):
    builder, histories, kept = TurnBuilder(renderer("smollm2")), [ASKED], []

    def act(number):
        chance = random.Random(f"{seed} {number}")
        messages = chance.choice(histories)
        if chance.random() < 0.2:
            messages = [user(f"Summary {number}"), *messages[1:]]
        text = chance.choice(["a", " b", "cc "]) + chance.choice(["", "<|im_end|>"])
        context = builder.context(chat(messages))
        if chance.random() < 0.1:  # its caller hung up
            return
        said = say(builder, context, text)
        kept.append(said)
        histories.append([*messages, said.message, user(chance.choice("xy"))])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(act, range(30)))
    trajectory = builder.trajectory()
    assert_trained_in_context(trajectory)
    sampled = [x for said in kept for x in said.sample.sampler_logprobs]
    assert sorted(trajectory.sampler_logprobs) == sorted(sampled)
    assert 1 < len(trajectory.rows) < len(kept)


def test_an_unknown_form_of_call_is_refused():
    builder = TurnBuilder(renderer("lfm2_2_5"))
    with pytest.raises(UsageError, match="response_template"):
        builder.context(chat(ASKED))
