"""An ordinary program on the openai client, with one tool. It knows nothing of afterword."""

import json
import operator
import re
from typing import Any

from openai import OpenAI

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
EXPRESSION = {"type": "string", "description": "Two numbers and a sign."}
CALCULATE = {
    "name": "calculate",
    "description": "Do arithmetic.",
    "parameters": {
        "type": "object",
        "properties": {"expression": EXPRESSION},
        "required": ["expression"],
    },
}
TOOLS: list[Any] = [{"type": "function", "function": CALCULATE}]


def calculate(expression: str) -> str:
    if not (parts := re.fullmatch(r"(\d{1,9}) ?([-+*/]) ?([1-9]\d{0,8})", str(expression))):
        return "Error: give two numbers and one of + - * /"
    return str(OPERATIONS[parts[2]](int(parts[1]), int(parts[3])))


def solve(base_url: str, api_key: str, prompt: str, answer: str) -> float:
    """Ask the question, run any calls, and return 1 if the last number said is the answer."""
    messages: list[Any] = [{"role": "user", "content": prompt}]
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            response = client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
            message: Any = response.choices[0].message
            messages.append(message)
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                result = calculate(json.loads(call.function.arguments).get("expression"))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return float(re.findall(r"-?\d+", message.content or "")[-1:] == [answer])
