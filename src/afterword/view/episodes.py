"""Turn a logged sample into what the page shows: a line of a list, or a conversation."""

import json
import re
from collections.abc import Iterable
from itertools import pairwise

from afterword._support.json_types import JsonObject, JsonValue
from afterword._support.spans import Tags, any_of, find_spans
from afterword.view.pictures import named_in

_PREVIEW = 300  # characters
_NOT_SEARCHED = {"role", "type", "id", "tool_call_id"}


def number(value: JsonValue) -> float | None:
    return value if isinstance(value, (float, int)) else None


def length_of(line: JsonObject) -> float:
    """Return a sample's tokens or, in a log that has none, its characters."""
    tokens = number(line.get("tokens"))
    return len(str(line.get("completion") or "")) if tokens is None else tokens


def ending_of(line: JsonObject) -> str:
    notes = line.get("notes")
    if isinstance(notes, dict) and ("failure" in notes or "failed_rewards" in notes):
        return "failed"
    return "length" if line.get("finish") == "length" else "eos"


def searched_text(*values: JsonValue) -> str:
    """Join all the text within some values, in lower case, in a form that SQLite takes."""
    text = "\n".join(_gather_texts(values, [])).lower().replace("\0", " ")
    return text if text.isascii() else text.encode(errors="replace").decode()


def _gather_texts(values: Iterable[JsonValue], texts: list[str]) -> list[str]:
    for value in values:
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, dict):
            _gather_texts([x for key, x in value.items() if key not in _NOT_SEARCHED], texts)
        elif isinstance(value, list):
            _gather_texts(value, texts)
    return texts


def summary(line: JsonObject, search: str = "") -> JsonObject:
    """Describe a line of the index for a list: its numbers, and its texts in short."""
    group, member = line["place"]
    parts = line.get("rewards")
    prompt = prompt_text(line.get("prompt"))
    return {
        "step": line["step"],
        "group": group,
        "member": member,
        "task": str(line.get("task") or ""),
        **{name: number(line.get(name)) for name in ("row", "reward", "advantage", "check")},
        "rewards": {k: number(x) for k, x in parts.items()} if isinstance(parts, dict) else {},
        "length": length_of(line),
        "unit": "tokens" if "tokens" in line else "characters",
        "ending": ending_of(line),
        "prompt": _shortened(prompt, _PREVIEW // 2),
        "text": _preview(str(line.get("completion") or ""), search),
    }


def _preview(text: str, search: str) -> str:
    """Cut a text short, around the first match if there is one."""
    found = text.lower().find(search.lower())
    if not search or found < 0 or len(text) <= _PREVIEW:
        return _shortened(text, _PREVIEW)
    start = max(found - _PREVIEW // 3, 0)
    end = start + _PREVIEW
    return ("…" if start else "") + text[start:end] + ("…" if end < len(text) else "")


def _shortened(text: str, limit: int) -> str:
    """Leave out a long text's middle: a question or an answer is mostly at its end."""
    return text if len(text) <= limit else f"{text[: limit // 3]} … {text[-2 * limit // 3 :]}"


def prompt_text(prompt: JsonValue) -> str:
    """Return a plain prompt, or the text of a chat's last message."""
    return _content(prompt[-1] if prompt and isinstance(prompt, list) else prompt)


def _content(message: JsonValue) -> str:
    content = message.get("content") if isinstance(message, dict) else message
    if isinstance(content, list):
        return "".join(map(_part_text, content))
    return str(content or "")


def _part_text(part: JsonValue) -> str:
    if isinstance(part, dict):
        return str(part.get("text") or "") if "text" in part else f"[{part.get('type')}]"
    return str(part)


def conversation(line: JsonObject, tags: Tags) -> JsonObject:
    """Lay a sample out as turns, each with its role and its plain and thinking parts by turns."""
    prompt, messages = line.get("prompt"), line.get("messages")
    opening = [_turn("prompt", [str(prompt)])] if prompt else []
    if isinstance(prompt, list):
        opening = [turn for message in prompt for turn in _turns(message, ())]
    if messages and isinstance(messages, list):
        turns = [turn for message in messages for turn in _turns(message, tags)]
    else:
        turns = [_turn("assistant", _split_thinking(str(line.get("completion") or ""), tags))]
    return {"opening": opening, "turns": turns, "notes": line.get("notes") or {}}


def _turn(role: str, parts: list[str]) -> JsonObject:
    return {"role": role, "parts": parts}


def _turns(message: JsonValue, tags: Tags) -> list[JsonObject]:
    """List a message's own turn, and one for each of its calls."""
    text = _content(message)
    if not isinstance(message, dict):
        return [_turn("prompt", [text])]
    role, calls = str(message.get("role")), message.get("tool_calls") or []
    turns = []
    if message.get("thinking"):
        turns.append(_turn(role, ["", str(message["thinking"]), text]))
    elif text or not calls:
        turns.append(_turn(role, _split_thinking(text, tags if role == "assistant" else ())))
    if turns and (names := named_in(message)):
        turns[0]["pictures"] = names
    for call in calls:
        function = call.get("function", call)
        arguments = json.dumps(function.get("arguments"), ensure_ascii=False)
        turns.append(_turn("call", [f"{function.get('name')} {arguments}"]))
    return turns


def _split_thinking(text: str, tags: Tags) -> list[str]:
    if not tags:
        return [text]
    edges = [edge for span in find_spans(text, tags) for edge in (span.start, span.end)]
    closed = re.search(any_of(close for _, close in tags), text)
    if not edges and closed:
        edges = [0, closed.start()]  # the prompt opened it
    return [text[start:end] for start, end in pairwise([0, *edges, len(text)])]
