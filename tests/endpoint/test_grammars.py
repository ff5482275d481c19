"""Whatever a grammar lets through fits, and what the model would write is let through."""

import functools
import json
import random
from types import SimpleNamespace

import chats
import jsonschema
import pytest
from chats import call, user
from schemas import DIGIT, SCHEMAS, listing, record

from afterword import UsageError
from afterword.chat.builder import TurnBuilder
from afterword.chat.codec import Codec
from afterword.chat.grammar import reply_grammar
from afterword.chat.messages import Chat
from afterword.chat.renderer import Renderer
from afterword.chat.schemas import check_schema
from afterword.inference.served.constraints import Vocabulary

FAMILIES = {  # each with the tokens at which its real model stops
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "glm4moe": ["<|observation|>", "<|user|>"],
    "glm4_7": ["<|observation|>", "<|user|>"],
    "llama3_1": ["<|eot_id|>"],
    "gptoss": ["<|call|>", "<|return|>"],
    "gemma4": ["<|tool_response>", "<turn|>"],
    "smollm2": ["<|im_end|>"],
}
PARAMETERS = record(
    note={"type": "string", "description": ""},
    unit={"$ref": "#/$defs/Unit"},
    count=DIGIT,
    maybe={"anyOf": [{"type": "string"}, {"type": "null"}]},
    sizes=listing({"$ref": "#/properties/count"}),
) | {"required": ["unit", "count"], "$defs": {"Unit": {"enum": ["m", "mm", "µm"]}}}
GOOD = {"note": "a <b>\n", "unit": "mm", "count": 3}
# What a walk tries to write next, so that it comes to an end.
FRAGMENTS = [*'"}],1', "null", '<|"|>', "</arg_value>", "\n</parameter>\n", "</tool_call>"]
FRAGMENTS += ["</think>", "<channel|>", "<|end|>", "er", "<parameter=a>"]


def tool(name, parameters):
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool("add", PARAMETERS), tool("adder", record())]


@functools.cache
def family(name):
    tokenizer = chats.tokenizer(name)
    stops = SimpleNamespace(eos_token_id=tokenizer.convert_tokens_to_ids(FAMILIES[name]))
    renderer = Renderer(Codec(tokenizer, SimpleNamespace(generation_config=stops)))
    renderer.prompt(Chat([user("Hi")]))
    return renderer, Vocabulary(renderer.codec)


class Turn:
    def __init__(self, name, tools=TOOLS, required=None, schema=None, strict=("add", "adder")):
        self.renderer, vocabulary = family(name)
        self.codec = self.renderer.codec
        self.chat = Chat([user("Hi")], {"tools": tools} if tools else {})
        self.context = TurnBuilder(self.renderer).context(self.chat, required)
        self.constraint = vocabulary.constraint(reply_grammar(self.context, schema, strict))

    def written(self, message):
        chat = Chat([*self.chat.messages, message], self.chat.arguments)
        text = self.renderer.replies.written(chat, self.context.text)
        assert text.startswith(self.context.opener)
        return text.removeprefix(self.context.opener)

    def accepts(self, text):
        (ids,) = self.codec.encode([text])
        constraint = self.constraint.copy()
        return not any(constraint.barred(list(ids[:n]))[x] for n, x in enumerate(ids))

    def walk(self, seed):
        """Draw allowed tokens at random, and parse the reply."""
        rng, constraint, ids, planned = random.Random(seed), self.constraint.copy(), [], []
        fragments = [*self.codec.encode(FRAGMENTS), *((x,) for x in self.codec.eos_ids)]
        while not ids or ids[-1] not in self.codec.eos_ids:
            assert len(ids) < 3000
            allowed = (~constraint.barred(ids)).nonzero()[:, 0].tolist()
            if not (planned and planned[0] in allowed):
                fitting = [x for x in fragments if x[0] in allowed and rng.random() < 0.5]
                others = [x for x in allowed if x < 259] or allowed  # a byte, not a marker
                planned = list(rng.choice(fitting)) if fitting and rng.random() < 0.7 else []
                planned = planned or [rng.choice(others)]
            ids.append(planned.pop(0))
        constraint.check()
        text = self.codec.completion(self.context.ids, tuple(ids))
        return self.context.parse(text, self.codec.ending(ids))


@pytest.mark.parametrize("question", SCHEMAS)
def test_any_answer_fits_its_schema(question):
    schema = SCHEMAS[question]
    check_schema(schema, "It")
    for seed, name in enumerate(FAMILIES):
        message, _ = Turn(name, tools=[], schema=schema, strict=()).walk(seed)
        jsonschema.validate(json.loads(message["content"]), schema)


@pytest.mark.parametrize("name", FAMILIES)
def test_any_required_call_fits_its_tool(name):
    turn = Turn(name, required="")
    schemas = {x["function"]["name"]: x["function"]["parameters"] for x in TOOLS}
    for seed in range(6):
        message, error = turn.walk(seed)
        assert not error and not message["content"]
        for each in message["tool_calls"]:
            jsonschema.validate(each["function"]["arguments"], schemas[each["function"]["name"]])
    assert turn.accepts(turn.written(call({}, "adder")))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("way", ["auto", "any", "named", "beside a schema", "loose"])
def test_the_templates_own_call_is_let_through_only_if_it_fits(name, way):
    options = {
        "any": {"required": ""},
        "named": {"required": "add"},
        "beside a schema": {"schema": record(name=DIGIT)},
        "loose": {"required": "add", "strict": ()},
    }
    turn = Turn(name, **options.get(way, {}))
    # Gemma's template sorts the arguments, and the grammar keeps the schema's order.
    good = {"unit": "mm", "count": 3} if name == "gemma4" else GOOD
    text = turn.written(call(good, "add"))
    if name == "gemma4":
        text = text.replace("count:3,", "").replace("}", ",count:3}")
    assert turn.accepts(text)
    for old, new in [("mm", "km"), ("count", "tally")]:
        assert turn.accepts(text[::-1].replace(old[::-1], new[::-1], 1)[::-1]) == (way == "loose")
    if way == "auto":
        assert turn.accepts(turn.written(chats.reply('Say {"name": "x"}.')))
    if way == "beside a schema":
        assert turn.accepts(turn.written(chats.reply('{"name": 1}')))
        assert not turn.accepts(turn.written(chats.reply("One.")))


def test_thinking_is_free_and_may_mention_a_call():
    for name, opening in [("qwen3", "<think>\n"), ("qwen3_5_think", "")]:
        thought = f"{opening}Is <tool_call> right?\n</think>\n\n"
        assert Turn(name).accepts(f"{thought}No.<|im_end|>")
        typed = Turn(name, tools=[], schema=DIGIT, strict=())
        assert typed.accepts(f"{thought}7<|im_end|>") and not typed.accepts(f"{thought}No.")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "integer", "minimum": 5, "maximum": 2}, "Unsatisfiable"),
        (record(a={"enum": []}), "Unsatisfiable"),
        (record(a={"$ref": "#"}), "requires itself"),
        ({"$ref": "#"}, "requires itself"),
        (listing(listing(DIGIT, 999, 999), 999, 999), "100,000 characters"),
        ({"$ref": "#/$defs/None"}, "does not exist"),
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"enum": list(range(20_000))}, "the most is 65,536"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, cause):
    with pytest.raises(UsageError, match=cause):
        check_schema(schema, "It")
        Turn("smollm2", tools=[], schema=schema, strict=())


def test_a_pattern_for_bare_text_is_refused_and_not_ignored():
    tools = [tool("add", record(code={"type": "string", "pattern": "^a$"}))]
    with pytest.raises(UsageError, match="limits the text of 'code'"):
        Turn("qwen3_5_think", tools)
    for name in ("qwen3", "gemma4"):
        (only, *_) = Turn(name, tools, required="add").walk(0).message["tool_calls"]
        assert only["function"]["arguments"] == {"code": "a"}
