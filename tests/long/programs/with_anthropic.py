import json
import sys

import anthropic

row = json.load(sys.stdin)
parameters = {"type": "object", "properties": {"number": {"type": "integer"}}}
locker = {"name": "locker", "description": "Open a locker.", "input_schema": parameters}
client = anthropic.Anthropic()
messages = [{"role": "user", "content": row["prompt"]}]

while True:
    with client.messages.stream(
        model="trained", max_tokens=1024, messages=messages, tools=[locker]
    ) as stream:
        answer = "".join(stream.text_stream)
        message = stream.get_final_message()
    if message.stop_reason != "tool_use":
        break
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": row["colour"]}
        for block in message.content
        if block.type == "tool_use"
    ]
    messages.append({"role": "assistant", "content": message.content})
    messages.append({"role": "user", "content": results})

print(float(answer == row["colour"]))
