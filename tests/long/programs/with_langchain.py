import json
import sys

from langchain.agents import create_agent

row = json.load(sys.stdin)


def locker(number: int) -> str:
    """Open a locker."""
    return row["colour"]


agent = create_agent("openai:trained", tools=[locker])
answer = agent.invoke({"messages": [row["prompt"]]})["messages"][-1].text
print(float(answer == row["colour"]))
