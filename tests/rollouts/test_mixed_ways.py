"""One batch holds single turns, an environment, tools and an agent, and each plays as if alone."""

import pytest
import tiny
import tool_model
from chats import user
from faulty_agent import post

from afterword.rollouts.task_metrics import by_task


def locker(number: int) -> str:
    """Open a locker.

    Args:
        number: Which one.
    """
    return "pink"


async def agent(base_url, api_key, prompt):
    return tiny.noise([await post(base_url, api_key, [user(prompt)])])[0]


class Echo:
    def reset(self):
        pass

    def step(self, action):
        return "again", len(action), False


def noise(completions):
    return tiny.noise(map(str, completions))


TASKS = [
    {"name": "plain", "data": ["red", "What"], "reward": noise, "max_new_tokens": 3},
    {"name": "game", "data": ["blue"], "env": Echo, "max_turns": 3, "max_new_tokens": 2},
    {"name": "tools", "data": tool_model.ROWS, "tools": [locker], "chat": True, "reward": noise},
    {"name": "agent", "data": ["green?"], "agent": agent, "max_new_tokens": 4},
]


@pytest.mark.parametrize("max_lag", [0, 1])
def test_four_ways_share_a_batch(train, tool_model_folder, max_lag):
    shared = {"model": tool_model_folder, "prompts_per_step": 4, "group_size": 2}
    shared |= {"data": None, "reward": None, "max_new_tokens": 40}
    run = train(tasks=TASKS, max_lag=max_lag, **shared)
    assert run.metrics["episodes/failed"] == 0 and run.metrics["reward/unscored"] == 0
    mixed = by_task(run.watch.batches[0])
    assert any(
        {"role": "tool", "content": "pink"}.items() <= m.items()
        for x in mixed["tools"]
        for m in x.messages
    )
    assert [len(x.turns) for x in mixed["game"]] == [3, 3]
    for place, task in enumerate(TASKS if not max_lag else []):
        own = {name: value for name, value in task.items() if name != "name"}
        if len(own["data"]) > 1:  # so that the group in that place has the same row
            own["data"] = [own["data"][mixed[task["name"]][0].row]]
        alone = train(**shared | own, steps=1).watch.batches[0][2 * place : 2 * place + 2]
        assert [(x.rows, x.reward) for x in alone] == [
            (x.rows, x.reward) for x in mixed[task["name"]]
        ]
