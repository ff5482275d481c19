"""Write tools, calls and results as plain text, for a chat template that knows no tools."""

import json

from afterword.chat.messages import Json, Message

_HOW_TO_CALL = 'To call one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>'


def with_plain_tools(messages: list[Message], tools: list[Json], role: str) -> list[Message]:
    """Move calls and results into the messages' text, and the tools into a first one of `role`."""
    plain: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        text = message.get("content", "")
        if message["role"] == "tool":
            text = f"<tool_response>{text}</tool_response>"
            if before.get("role") == "tool":  # many templates demand that speakers alternate
                text = f"{plain.pop()['content']}\n{text}"
            plain.append({"role": "user", "content": text})
        else:
            calls = [f"<tool_call>{_json(x)}</tool_call>" for x in message.get("tool_calls", ())]
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(others | {"content": "\n".join(filter(None, [text, *calls]))})
    return with_listed_tools(plain, tools, role, _HOW_TO_CALL)


def with_listed_tools(
    messages: list[Message], tools: list[Json], role: str, *advice: str
) -> list[Message]:
    """List the tools in a first message of `role`, with any lines of advice after them."""
    if not tools:
        return messages
    instruction = "\n".join(["You can call these tools:", *map(_json, tools), *advice])
    if not messages or messages[0]["role"] != role:
        return [{"role": role, "content": instruction}, *messages]
    parts = [messages[0]["content"], instruction]
    text = "\n\n".join(parts if role == "system" else reversed(parts))
    return [messages[0] | {"content": text}, *messages[1:]]


def _json(item: Json) -> str:
    """Write a tool's schema, or a call, without the wrapper that names its type."""
    function = {k: x for k, x in item.get("function", item).items() if k != "strict"}
    return json.dumps(function, ensure_ascii=False, default=str)
