"""Write tools, calls and results as plain text, for a chat template that knows no tools."""

import json
from typing import Any

from afterword.data.messages import Message

_INSTRUCTION = """You can call these tools:
{}
To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>"""


def with_plain_tools(messages: list[Message], tools: list[Any], role: str) -> list[Message]:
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
    if not tools:
        return plain
    instruction = _INSTRUCTION.format("\n".join(map(_json, tools)))
    if not plain or plain[0]["role"] != role:
        return [{"role": role, "content": instruction}, *plain]
    parts = [plain[0]["content"], instruction]
    text = "\n\n".join(parts if role == "system" else reversed(parts))
    return [plain[0] | {"content": text}, *plain[1:]]


def _json(item: Any) -> str:
    """Write a tool's schema, or a call, without the wrapper that names its type."""
    function = {k: x for k, x in item.get("function", item).items() if k != "strict"}
    return json.dumps(function, ensure_ascii=False, default=str)
