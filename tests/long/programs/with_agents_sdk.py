import json
import sys

from agents import Agent, Runner, function_tool

row = json.load(sys.stdin)


@function_tool
def locker(number: int) -> str:
    """Open a locker."""
    return row["colour"]


answer = Runner.run_sync(Agent(name="Porter", tools=[locker]), row["prompt"]).final_output
print(float(answer == row["colour"]))
