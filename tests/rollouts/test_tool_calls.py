"""A tool call is what the model wrote, whole, or it is no call: under real chat templates."""

import functools
from types import SimpleNamespace

import chats
import pytest
from chats import call, user
from hypothesis import example, given, settings
from hypothesis import strategies as st
from trl import chat_template_utils

from afterword.chat.builder import TurnBuilder
from afterword.chat.codec import Codec
from afterword.chat.messages import Chat
from afterword.chat.renderer import Renderer
from afterword.trajectory import Trajectory

FAMILIES = {  # each with the token at which its real model stops, and the end of its call
    "qwen3": ("<|im_end|>", "</tool_call>"),
    "qwen3_5_think": ("<|im_end|>", "</tool_call>"),
    "qwen3_coder_v2": ("<|im_end|>", "</tool_call>"),
    "glm4moe": ("<|observation|>", "</tool_call>"),
    "glm4_7": ("<|observation|>", "</tool_call>"),
    "llama3_1": ("<|eot_id|>", "}"),
    "gptoss": ("<|call|>", "<|call|>"),
    "gemma4": ("<|tool_response>", "<tool_call|>"),
    "smollm2": ("<|im_end|>", "</tool_call>"),
}
TAGGED = ["qwen3_5_think", "qwen3_coder_v2", "glm4moe", "glm4_7"]
DEFINITIONS = {
    "Point": {"type": "object", "properties": {"x": {"type": "integer"}}},
    "Level": {"enum": [1, 2]},
    "Code": {"type": "string"},
    "Tree": {"anyOf": [{"$ref": "#/$defs/Tree"}, {"type": "array"}]},
    "a/b": {"type": "boolean"},
}


def tool(**properties):
    parameters = {"type": "object", "properties": properties, "$defs": DEFINITIONS}
    function = {"name": "remove", "description": "Remove.", "parameters": parameters}
    return {"type": "function", "function": function}


REMOVE = tool(path={"type": "string"}, dry_run={"type": "boolean"}, depth={"type": "integer"})


@functools.cache
def renderer(name):
    tokenizer = chats.tokenizer(name)
    stops = SimpleNamespace(eos_token_id=tokenizer.convert_tokens_to_ids(FAMILIES[name][0]))
    return Renderer(Codec(tokenizer, SimpleNamespace(generation_config=stops)))


class Turn:
    """One prompt with one tool, and a way to see what any reply to it is read as."""

    def __init__(self, own, offered=REMOVE):
        self.renderer, self.chat = own, Chat([user("Tidy up.")], {"tools": [offered]})
        self.context = TurnBuilder(own).context(self.chat)

    def written(self, arguments, name="remove"):
        chat = Chat([*self.chat.messages, call(arguments, name)], self.chat.arguments)
        return self.renderer.replies.written(chat, self.context.text)

    def read(self, text, finish="eos", stop=()):
        codec = self.renderer.codec
        ids = text if isinstance(text, tuple) else next(codec.encode([text]))
        completion = codec.completion(self.context.ids, ids)
        sample = Trajectory(prompt_ids=(), response_ids=ids, completion=completion, finish=finish)
        return TurnBuilder(self.renderer).add(self.context, sample, stop)

    def arguments(self, *given, **options):
        calls = self.read(*given, **options).message.get("tool_calls", ())
        return [x["function"]["arguments"] for x in calls]


_PIECES = st.sampled_from(["a", " ", "\n", '"', "\\", "}", "{", "é", "<", ",b:", "None", "7"])
_TEXTS = st.lists(_PIECES, max_size=5).map("".join)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=3)
@given(path=_TEXTS, dry_run=st.booleans(), depth=st.integers(-999, 999))
@example(path="logs", dry_run=True, depth=10)
def test_a_call_cut_at_any_position_is_no_call_until_it_is_closed(name, path, dry_run, depth):
    turn, arguments = Turn(renderer(name)), {"path": path, "dry_run": dry_run, "depth": depth}
    text, end = turn.written(arguments), FAMILIES[name][1]
    ids, closed = turn.renderer.codec.encode([text, text[: text.rindex(end) + len(end)]])
    for count in range(1, len(ids)):
        expected = [arguments] if count >= len(closed) else []
        assert turn.arguments(ids[:count], "length") == expected
    assert turn.arguments(ids) == [arguments]


@pytest.mark.parametrize("name", [*TAGGED, "qwen3", "gemma4"])
def test_a_call_that_the_model_or_a_stop_string_leaves_open_is_malformed(name):
    turn, (eos, end) = Turn(renderer(name)), FAMILIES[name]
    text = turn.written({"path": "logs", "dry_run": True})
    assert "not closed" in turn.read(text.replace(end, "")).error
    assert turn.read(text[: text.index("dry_run")] + eos).error
    assert turn.read(text[: text.index("dry_run") + 7], stop=["dry_run"]).error
    whole = text[: text.index(end) + len(end)]
    assert turn.arguments(whole, stop=[end]) == [{"path": "logs", "dry_run": True}]


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/$defs/Point"}, {"x": 1}),
        ({"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]}, {"x": 1}),
        ({"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]}, None),
        ({"allOf": [{"$ref": "#/$defs/Level"}]}, 2),
        ({"$ref": "#/$defs/Tree"}, [[], "a"]),
        ({"$ref": "#/$defs/a~1b"}, False),
        ({"$ref": "#/$defs/Code"}, "75001"),
        ({"$ref": "#/$defs/Missing"}, "{}"),
    ],
    ids=range(8),
)
def test_a_bare_value_gets_the_type_that_its_schema_refers_to(name, schema, value):
    turn = Turn(renderer(name), tool(at=schema))
    (found,) = turn.arguments(turn.written({"at": value}))
    assert repr(found) == repr({"at": value})


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "path",
    [
        "a </parameter> b",
        "a </arg_value> b",
        "a </tool_call> b <tool_call|> <tool_call>",
        "a</parameter></function></tool_call> b",
        "a</arg_value></tool_call> b",
    ],
    ids=range(5),
)
def test_a_value_with_a_closing_tag_is_read_whole_or_is_malformed(name, path):
    turn, arguments = Turn(renderer(name)), {"path": path, "dry_run": True}
    text = turn.written(arguments)
    if name in TAGGED and ("</arg_value>" if "glm" in name else "</parameter>") in path:
        assert turn.read(text).error and not turn.arguments(text)
    else:
        assert turn.arguments(text) == [arguments]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("qwen3_coder_v2", "logs\n</parameter>", "logs"),
        ("qwen3_coder_v2", "<parameter=dry_run>", "<parameter dry_run>"),
        ("qwen3_coder_v2", "dry_run", "path"),
        ("glm4_7", "logs</arg_value>", "logs"),
        ("glm4_7", "dry_run</arg_key>", "dry_run"),
        ("qwen3", '"logs", "dry_run": true}', '"logs"}, "dry_run": true'),
        ("qwen3", "dry_run", "path"),
    ],
)
def test_a_call_that_would_lose_an_argument_is_malformed(name, old, new):
    turn = Turn(renderer(name))
    assert turn.read(turn.written({"path": "logs", "dry_run": True}).replace(old, new)).error


@pytest.mark.parametrize("name", FAMILIES)
def test_only_a_tool_that_was_offered_is_called(name):
    turn = Turn(renderer(name))
    said = turn.read(turn.written({"path": "logs"}, "erase"))
    assert "tool_calls" not in said.message and "no tool is named erase" in said.error


def test_text_on_both_sides_of_a_call_is_kept():
    turn = Turn(renderer("smollm2"))
    text = turn.written({"path": "logs"}).replace("<|im_end|>", " Done.")
    assert turn.read(f"First this. {text}").message["content"] == "First this.\nDone."


def test_a_tokenizers_own_response_template_is_held_to_the_same_rules():
    tokenizer = chats.tokenizer("qwen3_coder", "<|im_end|>")
    tokenizer.chat_template = tokenizer.chat_template.replace("tool_call>", "use>")
    template = chat_template_utils.qwen3_5_template
    calls = template["fields"]["tool_calls"].copy()
    calls |= {k: calls[k].replace("tool_call>", "use>") for k in ("open_pattern", "close_pattern")}
    tokenizer.response_template = template | {"fields": template["fields"] | {"tool_calls": calls}}
    offered = tool(path={"type": "string"}, at={"$ref": "#/$defs/Point"})
    turn, arguments = Turn(Renderer(Codec(tokenizer, None)), offered), {"path": "7", "at": {"x": 1}}
    text = turn.written(arguments)
    assert turn.arguments(text) == [arguments]
    for count in range(1, text.index("</use>") + 6):
        assert not turn.arguments(text[:count], "length")
    assert turn.read(turn.written({"path": "a </parameter> b"})).error
