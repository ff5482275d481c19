"""An agent that records what it saw, and goes wrong as its row says. It also runs as a command."""

import asyncio
import json
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

FAULTS = ["crash", "hang", "disconnect", "twice"]
LOST = FAULTS[:2]


async def post(base_url, api_key, messages, reads=True):
    address, body = urlsplit(base_url), json.dumps({"messages": messages, "stream": True})
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {api_key}"
    writer.write(
        f"{head}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    try:
        if not reads:
            return await reader.read(20)  # not even the status line and headers
        first = (await reader.read()).decode().partition("data: ")[2].partition("\n")[0]
        return json.loads(first)["choices"][0]["delta"]["content"]
    finally:
        writer.close()


async def agent(base_url, api_key, prompt, fault, folder):
    messages, seen = [{"role": "user", "content": prompt}], []
    for turn in range(2):
        if turn and fault == "crash":
            raise ZeroDivisionError("on purpose")
        if turn and fault == "hang":
            await asyncio.sleep(600)
        if fault == "disconnect":
            await post(base_url, api_key, messages, reads=False)
        copies = 2 if fault == "twice" else 1
        replies = await asyncio.gather(*(post(base_url, api_key, messages) for _ in range(copies)))
        seen += set(replies)
        messages += [{"role": "assistant", "content": seen[-1]}, {"role": "user", "content": "?"}]
    Path(folder, prompt).write_text(json.dumps(seen))
    return int(prompt)


if __name__ == "__main__":
    url, key = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
    print(asyncio.run(agent(url, key, **json.load(sys.stdin))))
