import json
import sys

from openai import OpenAI

row = json.load(sys.stdin)
parameters = {"type": "object", "properties": {"number": {"type": "integer"}}}
locker = {"name": "locker", "description": "Open a locker.", "parameters": parameters}
client, messages = OpenAI(), [{"role": "user", "content": row["prompt"]}]
while True:
    completion = client.chat.completions.create(
        model="trained", messages=messages, tools=[{"type": "function", "function": locker}]
    )
    messages.append(message := completion.choices[0].message)
    if not message.tool_calls:
        break
    for call in message.tool_calls:
        messages.append({"role": "tool", "tool_call_id": call.id, "content": row["colour"]})
print(float(message.content == row["colour"]))
