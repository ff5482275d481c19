"""Read tool calls in the forms that families of models write them.

A call is read whole or not at all: its end is found by reading its arguments, and never by
searching for a closing tag, which a value may hold and a reply that was cut off lacks.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from afterword.chat.messages import Json

NOT_CLOSED = "it is not closed"


class WrittenCall(NamedTuple):
    """A call as the model wrote it, before its name and its arguments' types are checked."""

    name: object
    arguments: object


# From a reply and the match of a call's opening, to the call and the place where its arguments end.
_Reader = Callable[[str, re.Match[str]], tuple[WrittenCall, int]]


@dataclass(frozen=True)
class Form:
    """One family's way of writing calls."""

    family: str
    opening: str  # a pattern
    read_call: _Reader
    closing: str  # a pattern, which must follow the arguments
    end_tags: tuple[str, ...] = ()  # the texts that end a call, where another may follow it
    value_end: str = ""  # the tag that ends a value, in forms that write values as bare text

    @property
    def has_bare_values(self) -> bool:
        """Whether strings have no quotes, so that only a schema tells them from numbers."""
        return bool(self.value_end)

    def read(self, text: str, eos: str) -> tuple[str, list[WrittenCall]]:
        """Return the text beside the calls, and the calls. Raises ValueError if any is broken."""
        text += eos if re.fullmatch(self.closing, eos) else ""
        opener, closer = re.compile(self.opening), re.compile(rf"\s*(?:{self.closing})")
        pieces, calls, position = [], [], 0
        while opening := opener.search(text, position):
            call, end = self.read_call(text, opening)
            closing = closer.match(text, end)
            if not closing:
                rest = text[end:].strip()
                raise ValueError(f"{NOT_CLOSED} before {rest[:40]!r}" if rest else NOT_CLOSED)
            pieces.append(text[position : opening.start()])
            calls.append(call)
            position = closing.end()
        content = "\n".join(filter(None, map(str.strip, [*pieces, text[position:]])))
        if calls and self.value_end and self.value_end in content:
            raise ValueError(f"{self.value_end} stands outside the call")
        return content, calls


def _unique(pairs: list[tuple[str, object]]) -> Json:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("it gives a name twice")
    return found


_JSON = json.JSONDecoder(object_pairs_hook=_unique)
_SPACE = re.compile(r"\s*")


def _json_after(text: str, opening: re.Match[str]) -> tuple[object, int]:
    space = _SPACE.match(text, opening.end())
    assert space
    return _JSON.raw_decode(text, space.end())


def _json_call(text: str, opening: re.Match[str]) -> tuple[WrittenCall, int]:
    """Read one JSON object that holds the name and the arguments."""
    call, end = _json_after(text, opening)
    if not isinstance(call, dict):
        raise ValueError("it is not a JSON object")
    key = "arguments" if "arguments" in call else "parameters"
    others = sorted(call.keys() - {"name", key, "type", "id"})
    if others:
        raise ValueError(f"{others[0]!r} stands outside the arguments")
    return WrittenCall(call.get("name"), call.get(key)), end


def _json_arguments(text: str, opening: re.Match[str]) -> tuple[WrittenCall, int]:
    arguments, end = _json_after(text, opening)
    return WrittenCall(opening["name"], arguments), end


def _tagged(
    family: str, function: str, key: str, value_start: str, value_end: str, padding: str = ""
) -> Form:
    """Make a form whose values are bare text between tags. Nothing in them can be escaped."""
    named, starts = re.compile(function), re.compile(key)
    argument = re.compile(
        rf"\s*{key}{value_start}{padding}(?P<value>.*?){padding}{value_end}", re.S
    )

    def read_call(text: str, opening: re.Match[str]) -> tuple[WrittenCall, int]:
        name = named.match(text, opening.end())
        if not name:
            raise ValueError("it names no tool")
        pairs: list[tuple[str, object]] = []
        position = name.end()
        while found := argument.match(text, position):
            if starts.search(found["value"]):  # or the next argument would be lost in this one
                raise ValueError(f"the value of {found['key']!r} is not closed")
            pairs.append((found["key"], found["value"]))
            position = found.end()
        return WrittenCall(name["name"], _unique(pairs)), position

    closing = r"(?:</function>\s*)?</tool_call>"
    return Form(family, "<tool_call>", read_call, closing, ("</tool_call>",), value_end)


_GEMMA_PART = re.compile(
    r'<\|"\|>(?P<text>.*?)<\|"\|>|"(?:[^"\\]|\\.)*+"|(?P<null>None)\b(?!:)|(?P<end><tool_call\|>)'
    r'|(?<=[{,])\s*+(?P<key>[^{}\[\],:"<]++):',
    re.S,
)


def _gemma_call(text: str, opening: re.Match[str]) -> tuple[WrittenCall, int]:
    """Read arguments that are JSON but for their bare keys, and their own marks around strings."""
    name = re.compile(r"call:([\w.-]+)").match(text, opening.end())
    if not name:
        raise ValueError("it names no tool")
    written, position = "", name.end()
    for part in _GEMMA_PART.finditer(text, position):
        written, position = written + text[position : part.start()], part.end()
        if part["end"]:
            return WrittenCall(name[1], _JSON.decode(written)), part.start()
        if part["text"] is not None:
            written += json.dumps(part["text"])
        elif part["key"]:
            written += f"{json.dumps(part['key'].strip())}:"
        else:
            written += "null" if part["null"] else part[0]
    raise ValueError(NOT_CLOSED)


FORMS = (
    # Also Qwen3, and the plain fallback
    Form("Qwen2.5", "<tool_call>", _json_call, "</tool_call>", ("</tool_call>",)),
    _tagged(
        "Qwen3.5",
        r"\s*<function=(?P<name>[^>\n]+)>",
        r"<parameter=(?P<key>[^>\n]+)>",
        "",
        "</parameter>",
        padding=r"\n?",
    ),
    _tagged(
        "GLM",
        r"\s*(?P<name>[\w.-]+)",
        r"<arg_key>(?P<key>[^<]+)</arg_key>",
        r"\s*<arg_value>",
        "</arg_value>",
    ),
    Form(
        "Llama 3",
        r'(?:<\|python_tag\|>)?(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]+",\s*'
        r'"parameters":)',
        _json_call,
        r"<\|eo[tm]_id\|>|\Z",
    ),
    Form(
        "gpt-oss",
        r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[\w.-]+)"
        r"(?s:.*?)(?:<\|message\|>|\Z)",
        _json_arguments,
        r"<\|call\|>",
    ),
    Form(
        "Gemma 4",
        r"<\|tool_call>",
        _gemma_call,
        r"<tool_call\|>(?:<\|tool_response>)?",
        ("<tool_call|>",),
    ),
)
