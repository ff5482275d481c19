"""Convert chat messages from the forms that people store to the one that templates are given."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from afterword._support.cells import checked_text, parsed, plain, structured, without_nulls
from afterword.chat.limits import MAX_CHAT_PIXELS, MAX_PICTURES
from afterword.chat.pictures.parts import is_picture_part, mark, source_of
from afterword.chat.pictures.picture import Picture, is_image, read_picture
from afterword.errors import UsageError

Json = dict[str, Any]
Message = Json

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
}
_SHAREGPT_ROLES = (
    _ROLES
    | dict.fromkeys(("chatgpt", "bing", "bard"), "assistant")
    | dict.fromkeys(("observation", "function_response", "function"), "tool")
)
_TEXT_PARTS = ("text", "input_text", "output_text")
_TEXT_KEYS = ("text", "value", "content")  # under which a part may have its text
_SPEAKER = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](\w+)""")


def tool_name(tool: object) -> str:
    if not isinstance(tool, dict):
        return getattr(tool, "__name__", "")
    function = tool.get("function")
    return str((function if isinstance(function, dict) else tool).get("name") or "")


@dataclass(frozen=True)
class Chat:
    """A list of messages, with the arguments that the chat template needs for them."""

    messages: list[Message]  # normalised
    arguments: Json = field(default_factory=dict)  # for the template, with any `tools`
    where: str = "The chat"  # as an error message names it


def unpacked(value: Any, where: str) -> Any:
    """Unpack the messages that a cell holds as an array or as text; return other cells as is."""
    if isinstance(value, dict) and (value.get("role") or value.get("from")):
        return [value]
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    speaker = re.match(r"\s*\[\s*\{", value) and _SPEAKER.search(value)
    if not speaker:
        return value
    found, is_known = parsed(value), speaker[1].lower() in _ROLES
    if isinstance(found, list):
        return found if is_known or all(map(_is_message, found)) else value
    if is_known and not re.search(r"\}\s*\]\s*[^\s,}\])]", value):  # unless text follows them
        raise UsageError(
            f"{where} starts like chat messages, but is cut off or is not JSON. "
            "Save the data as JSON Lines."
        )
    return value


def unpacked_reply(value: Any, where: str) -> Any:
    """Unpack a side of a pair, which may also be the text of one message of the assistant's."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        speaker = _SPEAKER.search(value)
        if speaker and _SHAREGPT_ROLES.get(speaker[1].lower()) == "assistant":
            found = unpacked(parsed(value), where)
            return found if isinstance(found, list) else value
    return unpacked(value, where)


def checked_messages(value: Any, where: str) -> list[Message]:
    """Validate a list of messages, and give ShareGPT's their `role` and `content`."""
    if isinstance(value, list):
        value = [_from_sharegpt(item, where) for item in value]
    if not isinstance(value, list) or not all(map(_is_message, value)):
        raise UsageError(
            f"{where} must be text, or a list of messages with 'role' and 'content'; "
            f"found {value!r:.60}."
        )
    return value


def normalised(messages: list[Message], where: str, is_padded: bool = False) -> list[Message]:
    """Convert messages to one form: string content, OpenAI's calls, dict arguments, no nulls.

    A picture becomes a mark in the content, and its message holds it under `pictures`.
    With `is_padded`, nulls among a call's arguments are other calls' keys, and are dropped too.
    """
    result: list[Message] = []
    pictures: list[Picture] = []
    for number, message in enumerate(messages, 1):
        result.append(
            _normalised(plain(message), f"{where}, message {number}", is_padded, pictures)
        )
    checked_text(json.dumps(result, ensure_ascii=False, default=str), where)
    return result


def _is_message(item: object) -> bool:
    if not (isinstance(item, dict) and isinstance(item.get("role"), str)):
        return False
    others = ("tool_calls", "function_call", *REASONING_KEYS)
    content = plain(item.get("content"))
    if content is None:
        return any(plain(item.get(key)) for key in others)
    return isinstance(content, str | list) or item["role"] == "tool"


def _from_sharegpt(item: object, where: str) -> object:
    if not isinstance(item, dict) or item.get("role") or not isinstance(item.get("from"), str):
        return item
    speaker, text = item["from"].lower(), item.get("value")
    others = {key: x for key, x in item.items() if key not in ("from", "value", "role", "content")}
    if speaker == "function_call":
        return {"role": "assistant", "tool_calls": structured(text, f"{where}: a call"), **others}
    if speaker not in _SHAREGPT_ROLES:
        raise UsageError(f"{where} has a message from {speaker!r}. Use human, gpt or system.")
    return {"role": _SHAREGPT_ROLES[speaker], "content": text, **others}


def role_of(message: Message) -> str:
    """Return a message's role by its usual name, however it is spelt."""
    role: str = message["role"]
    return _ROLES.get(role.strip().lower(), role)


def _normalised(given: Message, where: str, is_padded: bool, pictures: list[Picture]) -> Message:
    """Normalise one message, and add its pictures to those of the chat so far."""
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = role_of(message)
    reasoning = next(filter(None, [message.pop(key, None) for key in REASONING_KEYS]), "")
    content, earlier = message.get("content", ""), len(pictures)
    if isinstance(message.get("images"), list):  # Ollama's form
        first = [{"type": "image", "image": image} for image in message.pop("images")]
        content = (
            first + (content if isinstance(content, list) else [content]) if first else content
        )
    if not isinstance(content, str):
        if message["role"] == "tool" and not _has_parts(content):
            message["content"] = json.dumps(content, ensure_ascii=False, default=str)
        else:
            message["content"], thoughts = _joined(content, where, pictures)
            reasoning = reasoning or thoughts
    if pictures[earlier:]:
        if message["role"] == "assistant":
            raise UsageError(f"{where} is a reply with a picture, which no model can write.")
        message["pictures"] = pictures[earlier:]
    if not isinstance(reasoning, str):
        raise UsageError(f"{where}: its reasoning must be text; found {reasoning!r:.40}.")
    if reasoning:  # templates differ in the name that they read
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    if message.get("weight", 1) not in (0, 1):
        raise UsageError(f"{where} has the weight {message['weight']!r:.40}; it must be 0 or 1.")
    if message.get("images"):
        raise UsageError(f"{where}: its images must be a list.")
    old_form = message.pop("function_call", None)
    calls = structured(message.pop("tool_calls", None) or old_form, f"{where}: tool_calls")
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, where, is_padded) for call in calls]
        return message
    return message | {"content": message.get("content", "")}


def _has_parts(content: object) -> bool:
    parts = content if isinstance(content, list) else ()
    return any((isinstance(x, dict) and "type" in x) or is_image(x) for x in parts)


def _joined(parts: list[Any], where: str, pictures: list[Picture]) -> tuple[str, str]:
    """Join a message's parts; return their text and their reasoning."""
    text = thoughts = ""
    for part in parts:
        if is_picture_part(part):
            pictures.append(_picture(part, where, pictures))
            text += mark(pictures[-1])
            continue
        part = without_nulls(part) if isinstance(part, dict) else {"text": part}
        kind = part.get("type", "text" if "text" in part else next(iter(part), ""))
        keys = (kind, *_TEXT_KEYS) if kind in REASONING_KEYS else _TEXT_KEYS
        own = next((part[key] for key in keys if isinstance(part.get(key), str)), None)
        if kind in _TEXT_PARTS and own is not None:
            text += own
        elif kind in REASONING_KEYS and own is not None:
            thoughts += own
        else:
            raise UsageError(
                f"{where} has a part of the type {kind!r:.40} with no text, and a model is given "
                "only text and pictures. Remove the part, or the row."
            )
    return text, thoughts


def _picture(part: object, where: str, earlier: list[Picture]) -> Picture:
    if source_of(part) is None:
        raise UsageError(
            f"{where} has a part of the type 'image' with no picture. Put one in the part, or in "
            "the column `image` or `images`."
        )
    pixels = sum(x.size[0] * x.size[1] for x in earlier)
    if len(earlier) >= MAX_PICTURES or pixels > MAX_CHAT_PIXELS:
        raise UsageError(
            f"{where} passes the limit of {MAX_PICTURES} pictures, or {MAX_CHAT_PIXELS:,} pixels, "
            "in one chat. Send fewer or smaller ones."
        )
    return read_picture(source_of(part), f"{where}: its picture")


def _call(call: object, where: str, is_padded: bool) -> Json:
    call = structured(call, f"{where}: a call")
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UsageError(f"{where} has a tool call with no name: {call!r:.60}.")
    name = function["name"]
    given = function.get("arguments", function.get("parameters"))
    arguments = structured(given, f"{where}: the arguments of {name!r}") or {}
    if not isinstance(arguments, dict):
        raise UsageError(f"{where}: the arguments of {name!r} must be an object.")
    if is_padded and not isinstance(given, str):
        arguments = without_nulls(arguments)
    own = {k: x for k, x in call.items() if x is not None and (function is not call or k == "id")}
    return own | {"type": "function", "function": {"name": name, "arguments": arguments}}
