"""Write the grammar of tool calls, in each form that `call_forms` reads."""

from collections.abc import Collection
from typing import NamedTuple

from afterword.chat.argument_grammar import GEMMA, GLM, QWEN, Tagging, tagged_arguments
from afterword.chat.context import TurnContext
from afterword.chat.lark import ANY, SPACE, Rules, either, literal
from afterword.chat.messages import Json, tool_name
from afterword.chat.schemas import moved
from afterword.errors import UsageError

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class _Spelling(NamedTuple):
    """The parts of a call in order, as Lark's literals and patterns."""

    tag: str  # after which there must be a call; "" if only a tool's name shows that it is one
    before_name: str
    after_name: str
    closing: str
    tagging: Tagging | None = None  # None where the arguments are JSON
    header: str = ""  # what may stand before the tag, and is no text of the reply's


_TAG, _END_TAG = '"<tool_call>"', '"</tool_call>"'
_SPELLINGS = {
    "Qwen2.5": _Spelling(
        _TAG, r'/\n?\{"name": ?"/', r'/", ?"arguments": ?/', rf"/\}}\n?/ {_END_TAG}"
    ),
    "Qwen3.5": _Spelling(_TAG, r'"\n<function="', r'">\n"', rf'"</function>\n" {_END_TAG}', QWEN),
    "GLM": _Spelling(_TAG, "", r"/\n?/", _END_TAG, GLM),
    "Llama 3": _Spelling(
        "",
        r'/\{[ \n\t]{0,8}("type":[ \n\t]{0,8}"function",[ \n\t]{0,8})?"name":[ \n\t]{0,8}"/',
        r'/",[ \n\t]{0,8}"parameters": ?/',
        '"}"',
        header='"<|python_tag|>"?',
    ),
    "gpt-oss": _Spelling(
        '"to=functions."',
        "",
        r'/(<\|channel\|>commentary)?( (<\|constrain\|>)?json)?/ "<|message|>"',
        '"<|call|>"',
        header=r"/(<\|start\|>assistant)?(<\|channel\|>commentary)? ?/",
    ),
    "Gemma 4": _Spelling('"<|tool_call>"', '"call:"', '"{"', '"}<tool_call|>"', GEMMA),
}


class CallGrammar:
    """Rules for the calls of a context's tools. Only a strict tool's arguments must fit it."""

    def __init__(self, context: TurnContext, rules: Rules, strict: Collection[str]) -> None:
        self._rules, self._codec = rules, context.renderer.codec
        form = context.renderer.parser.form
        self._spelling = _SPELLINGS.get(form.family)
        self.repeats = bool(self._spelling and form.end_tags)  # another call may follow one
        self._schemas = {
            tool_name(tool): parameters_of(tool) if tool_name(tool) in strict else None
            for tool in context.tools
        }

    def from_name(self, after_name: str) -> str:
        """A call from its name on. In a form that is not known, all is free after the name."""
        if self._spelling is None and not any(self._schemas.values()):
            names = [literal(name + after_name) for name in self._schemas]
            return f"{either(names)} {self._rules.terminal(ANY)}"
        return self._named("")

    def after(self, text: str) -> str:
        """Some text, and then a call."""
        spelling, rules = self._known(), self._rules
        if spelling.tag:
            opening = rules.shortest(text, spelling.tag)
            return rules.rule(f"{opening} {self._named(spelling.before_name)}")
        # A lexeme that ends as soon as it can would leave out the last space.
        after_name = spelling.after_name.replace(" ?/", "/")
        calls = [
            f'{rules.shortest(text, spelling.before_name, literal(name), after_name)} " "? '
            + self._rest(name)
            for name in self._schemas
        ]
        return rules.rule(either(calls))

    def alone(self) -> str:
        """As many calls as the form allows, and no text."""
        spelling, rules = self._known(), self._rules
        if not spelling.tag:
            return self._whole_objects()
        opening = rules.terminal(SPACE, spelling.header, spelling.tag)
        call = rules.rule(f"{opening} {self._named(spelling.before_name)}")
        return rules.rule(f"{call}+") if self.repeats else call

    def _whole_objects(self) -> str:
        """Calls that are bare JSON, in the lexemes of JSON, so that an answer may begin alike."""
        calls = []
        for name, schema in self._schemas.items():
            arguments = moved(schema or {"type": "object"}, "#/properties/parameters")
            properties = {"name": {"const": name}, "parameters": arguments}
            whole = _NO_PARAMETERS | {"properties": properties, "required": list(properties)}
            calls.append(self._rules.json(whole))
        return f"{self._known().header} {either(calls)}"

    def _named(self, before: str) -> str:
        after = self._known().after_name
        calls = [
            f"{self._rules.terminal(before, literal(name), after)} {self._rest(name)}"
            for name in self._schemas
        ]
        return self._rules.rule(either(calls))

    def _rest(self, name: str) -> str:
        """A tool's arguments, and the end of its call."""
        spelling, rules, schema = self._known(), self._rules, self._schemas[name]
        if spelling.tagging:
            arguments = tagged_arguments(rules, spelling.tagging, schema, name)
        else:
            arguments = rules.json(schema or {"type": "object"})
        endings = {literal(self._codec.decode([x])): f"<[{x}]>" for x in self._codec.eos_ids}
        return f"{arguments} {endings.get(spelling.closing) or rules.terminal(spelling.closing)}"

    def _known(self) -> _Spelling:
        if self._spelling is None:
            raise UsageError(
                "This model's form of tool call cannot be enforced. Leave out strict, and do not "
                "ask for typed output beside tools."
            )
        return self._spelling


def parameters_of(tool: Json) -> Json:
    """Return the schema of a tool's arguments, which are an object whether or not it says so."""
    return (tool["function"].get("parameters") or _NO_PARAMETERS) | {"type": "object"}
