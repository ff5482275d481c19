import json
import sys

from pydantic_ai import Agent

row = json.load(sys.stdin)


def locker(number: int) -> str:
    """Open a locker."""
    return row["colour"]


answer = Agent("openai:trained", tools=[locker]).run_sync(row["prompt"]).output
print(float(answer == row["colour"]))
