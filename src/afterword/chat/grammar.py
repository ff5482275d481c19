"""Write the grammar of a reply that must fit a schema, call a tool, or call tools strictly.

It is a grammar of text, as the reply's parser reads text: a tag may be one token, or be spelt out.
"""

from collections.abc import Collection
from typing import NamedTuple

from afterword.chat.call_grammar import CallGrammar
from afterword.chat.context import TurnContext
from afterword.chat.lark import ANY, SPACE, Rules, either, literal
from afterword.chat.messages import Json
from afterword.chat.replies import has_closed_thinking, open_thinking
from afterword.errors import UsageError
from afterword.settings.sampling import THINK_TAGS


class Grammar(NamedTuple):
    lark: str
    begun: str = ""  # the start of its text, which the prompt already holds


def reply_grammar(
    context: TurnContext, schema: Json | None, strict: Collection[str]
) -> Grammar | None:
    """Return the grammar of what may follow a context; None if anything may."""
    rules = Rules()
    if context.required_tool is not None:
        return _required_call(context, rules, strict)
    if schema is None and not strict:
        return None
    thinking = _thinking(context, rules)
    if schema is None:
        text = _text(context, rules)
        calls = CallGrammar(context, rules, strict)
        call = calls.after(text)
        answer = f"{call}* {text}" if calls.repeats else either([call, text])
        return Grammar(rules.grammar(f"{thinking} {answer}"))
    if context.chat.messages[-1]["role"] == "assistant":
        raise UsageError("Typed output cannot go on from the assistant's message. Leave that out.")
    answers = [f"{_lead(context, rules)} {rules.json(schema)}"]
    if context.tools:
        answers.append(CallGrammar(context, rules, strict).alone())
    return Grammar(rules.grammar(f"{thinking} {either(answers)}"))


def _required_call(context: TurnContext, rules: Rules, strict: Collection[str]) -> Grammar:
    """The prompt ends with the call's opening, and with its name too if only one will do."""
    renderer = context.renderer
    opener, after_name = renderer.parser.opener(context.chat, renderer.prompt(context.chat))
    calls = CallGrammar(context, rules, strict)
    more = f"{calls.alone()}?" if calls.repeats else ""
    start = f"{calls.from_name(after_name)} {more}"
    return Grammar(rules.grammar(start), context.opener.removeprefix(opener))


def _thinking(context: TurnContext, rules: Rules) -> str:
    """Let a model that thinks do so freely, before its answer."""
    opened = open_thinking(context.text).strip()
    if opened:
        return rules.shortest(ANY, literal(dict(THINK_TAGS)[opened]))
    spans = [
        rules.shortest(SPACE, literal(opener), ANY, literal(closer))
        for opener, closer in _possible_tags(context)
    ]
    return f"{either(spans)}?" if spans else ""


def _text(context: TurnContext, rules: Rules) -> str:
    """Any text but thinking, in which a mention of a call's tag must begin no call."""
    openers = [literal(opener) for opener, _ in _possible_tags(context)]
    return rules.terminal(f"{ANY} & ~({SPACE} {either(openers)} {ANY})" if openers else ANY)


def _possible_tags(context: TurnContext) -> list[tuple[str, str]]:
    """List the tags with which the model may begin to think: those that its tokenizer knows."""
    if has_closed_thinking(context.text):
        return []
    tokenizer = context.renderer.codec.tokenizer
    template, added = str(tokenizer.chat_template), tokenizer.get_added_vocab()
    return [pair for pair in THINK_TAGS if pair[0] in template or pair[0] in added]


def _lead(context: TurnContext, rules: Rules) -> str:
    """What stands before an answer. gpt-oss begins a new message for it, after its thinking."""
    lead = context.renderer.replies.layout.lead.strip()
    if lead:
        return rules.terminal(SPACE, '"<|start|>assistant"?', literal(lead), SPACE)
    return rules.terminal(r"/[ \n]{1,4}/") + "?"
