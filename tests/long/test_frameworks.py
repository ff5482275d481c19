"""Programs on the usual frameworks, with their default settings, train and stream unchanged."""

import asyncio
import shlex
import sys
from pathlib import Path

import pytest
import tiny
import tool_model

import afterword

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("with_*.py"))


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2", "LOGFIRE_SEND_TO_LOGFIRE"):
        monkeypatch.setenv(name, "false")


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_program_trains_unchanged(program, tool_model_folder, train, tmp_path):
    # A group's two rollouts find different colours. The gradients of equal ones would cancel.
    flag = shlex.quote(str(tmp_path / "flag"))
    colour = f"$(mkdir {flag} 2>/dev/null && echo red || (rmdir {flag}; echo blue))"
    recoloured = f'sed -E "s/red|green|blue|pink/{colour}/"'
    run = train(
        agent_command=f"{recoloured} | {shlex.join([sys.executable, str(program)])}",
        model=tool_model_folder,
        data=tool_model.ROWS,
        reward=lambda completions: list(range(len(completions))),  # so that the weights move
        steps=3,
        prompts_per_step=1,
        group_size=2,
        max_new_tokens=40,
        temperature=0.5,
        lr=1e-4,
    )
    steps = tiny.lines(run.folder / "metrics.jsonl")
    print(program.stem, "mismatch/max", max(step["mismatch/max"] for step in steps))
    for step in steps:
        assert step["rewards/agent_command"] == 1 and not step["reward/unscored"]
        assert (step["turns/mean"], step["tools/calls"], step["turns/forked"]) == (2, 1, 0)
        assert step["mismatch/max"] < 1e-4
    assert len(steps) == 3 and all(gradient.norm() > 0 for gradient in run.watch.gradients)


def locker(number: int) -> str:
    """Open a locker."""
    return "pink"


async def agents_sdk():
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Porter", tools=[function_tool(locker)])
    events = Runner.run_streamed(agent, tool_model.QUESTION).stream_events()
    raw = [event.data async for event in events if event.type == "raw_response_event"]
    return "".join(x.delta for x in raw if x.type == "response.output_text.delta")


async def langchain():
    from langchain.agents import create_agent

    agent = create_agent("openai:trained", tools=[locker])
    chunks = agent.astream({"messages": [tool_model.QUESTION]}, stream_mode="messages")
    return "".join([x.text async for x, _ in chunks if x.type == "AIMessageChunk"])


async def pydantic_ai():
    from pydantic_ai import Agent

    async with Agent("openai:trained", tools=[locker]).run_stream(tool_model.QUESTION) as result:
        return await result.get_output()


@pytest.mark.parametrize("program", [agents_sdk, langchain, pydantic_ai])
def test_a_framework_streams_from_a_served_model(program, tool_model_folder, monkeypatch):
    with afterword.load(tool_model_folder, precision="fp32").serve(temperature=0) as url:
        for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
            monkeypatch.setenv(name, url)
        monkeypatch.setenv("OPENAI_API_KEY", "any")
        assert asyncio.run(program()) == "pink"
