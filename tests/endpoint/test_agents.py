"""Training through the endpoint."""

import asyncio
import logging
import math
import re
import sys
import threading
from pathlib import Path

import faulty_runs
import openai
import psutil
import pytest
import tiny
import torch
from chats import reply, user
from faulty_agent import post

import afterword

SMALL = {"reward": None, "steps": 1, "prompts_per_step": 2, "group_size": 2}


def chat_with(base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)

    def ask(*messages, **body):
        completion = client.chat.completions.create(model="any", messages=messages, **body)
        return completion.choices[0].message.content

    return ask


def winding(base_url, api_key, prompt):
    """Appends, asks the same again, branches, and then rewrites its history."""
    ask = chat_with(base_url, api_key)
    first = ask(user(prompt))
    second = ask(user(prompt), reply(first), user("?"))
    ask(user(prompt))
    ask(user(prompt), reply(first), user("b"))
    return tiny.noise([ask(user(f"h:{len(second)}"), max_tokens=2) + first])[0]


async def brief(base_url, api_key, prompt):
    return tiny.noise([await post(base_url, api_key, [user(prompt)])])[0]


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "klpo"])
def test_each_token_is_trained_once_in_its_own_context(train, algorithm):
    run = train(agent=winding, algorithm=algorithm, temperature=0.7, **SMALL)
    model = tiny.model()
    for x in run.watch.batches[0]:
        assert len(x.turns) == 5 and x.turns[-1].stop - x.turns[-1].start <= 2
        assert [turn.row for turn in x.turns] == [0, 0, 1, 2, 3]
        expected = []
        for row in x.rows:
            ids = torch.tensor([row.prompt_ids + row.response_ids])
            logprobs = (model(ids).logits[0] / 0.7).log_softmax(-1)
            places = [len(row.prompt_ids) + offset for offset in row.action_offsets]
            expected += [logprobs[place - 1, ids[0, place]].item() for place in places]
        assert x.sampler_logprobs == pytest.approx(expected, abs=1e-4)
    assert run.watch.gradients[0].norm() > 0


def test_eval_collect_and_rows_without_a_prompt(model_folder, tmp_path):
    async def agent(base_url, api_key, word):
        await post(base_url, api_key, [user(word)])
        return None if word == "b" else 2

    threads = set(threading.enumerate())
    rows = [{"word": "a"}, {"word": "b"}]
    settings = {"model": model_folder, "data": rows, "max_new_tokens": 3, "agent": agent}
    ones = {"reward": lambda completions: [1] * len(completions)}
    assert afterword.evaluate(**settings | ones)["reward/mean"] == 2
    assert afterword.evaluate(**settings)["reward/unscored"] == 1
    store = afterword.collect(**settings | ones, steps=1, prompts_per_step=2, out=tmp_path / "s")
    run = afterword.train(model=model_folder, rollouts=store, steps=1, out=tmp_path / "run")
    assert run.metrics["reward/mean"] == 2
    assert not [x for x in set(threading.enumerate()) - threads if x.name == "endpoint"]


def test_a_resumed_run_samples_what_it_would_have(tmp_path):
    settings = SMALL | {"agent": brief, "checkpoint_every": 1, "lr_schedule": "constant"}
    whole = tiny.train(tmp_path / "whole", **settings | {"steps": 2})
    tiny.train(tmp_path / "parts", **settings)
    resumed = tiny.train(tmp_path / "parts", **settings | {"steps": 2}, resume=True, max_agents=1)
    ours, theirs = ([x.response_ids for x in run.watch.batches[-1]] for run in (resumed, whole))
    assert ours == theirs


def test_retries_limits_and_expired_keys(train):
    keys = []

    def agent(base_url, api_key):
        for expired in keys:
            with pytest.raises(openai.AuthenticationError):
                chat_with(base_url, expired)(user("a"))
        keys.append(api_key)
        ask = chat_with(base_url, api_key)
        first = ask(user("a"))
        assert ask(user("a"), extra_headers={"x-stainless-retry-count": "1"}) == first
        with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
            ask(user("a" * 40))
        ask(user("a"))
        with pytest.raises(openai.BadRequestError, match="max_turns"):
            ask(user("b"))
        return len(keys)

    run = train(agent=agent, max_agents=1, max_turns=2, max_episode_tokens=30, **SMALL)
    results = [(x.reward, len(x.turns), x.finish) for x in run.watch.batches[0]]
    assert results == [(n, 2, "length") for n in range(1, 5)]


def test_a_reply_that_was_not_waited_for_is_not_trained(train, monkeypatch):
    from afterword.sampling.runner import Runner

    step, has_left = Runner.step, threading.Event()
    monkeypatch.setattr(Runner, "step", lambda *x: (has_left.wait(), step(*x)))

    async def agent(base_url, api_key):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(post(base_url, api_key, [user("a")]), 0.3)
        has_left.set()
        await post(base_url, api_key, [user("b")])
        return 1

    one = {"prompts_per_step": 1, "group_size": 1, "algorithm": "klpo"}
    run = train(agent=agent, agent_timeout=0.2, **SMALL | one)  # waiting for a reply is not idle
    ((x,),) = run.watch.batches
    assert len(x.turns) == 1 and x.prompt == [user("b")] and x.reward == 1


RELEASED = threading.Event()
FAULTS = {
    "raised ZeroDivisionError": lambda: 1 / 0,
    "raised SystemExit": sys.exit,
    "returned 'good'": lambda: "good",
    "returned nan": lambda: math.nan,
    "gave no reward": lambda: None,
    "(agent_timeout)": RELEASED.wait,
}


def test_a_faulty_function_loses_only_its_own_rollout(train, caplog):
    def agent(base_url, api_key, prompt):
        if prompt != "never had a reply":
            chat_with(base_url, api_key)(user("a"))
        return FAULTS.get(prompt, lambda: 1)()

    causes = [*FAULTS, "never had a reply", "fine"]
    sizes = {"prompts_per_step": len(causes), "group_size": 1, "algorithm": "klpo"}
    with caplog.at_level(logging.WARNING):
        run = train(agent=agent, data=causes, agent_timeout=2, shuffle=False, **SMALL | sizes)
    RELEASED.set()
    *lost, fine = run.watch.batches[0]
    assert fine.reward == 1 and "Lost 7 of 8 rollouts" in caplog.text
    for x, cause in zip(lost, causes, strict=False):
        assert x.reward == (0 if cause.startswith("raised") else None)
        assert cause in x.notes["failure"]


SCRIPT = """
row=$(cat)
sleep 600 & echo $! >> pids
case $row in
  *crash*) printf 'last \\033[2Jwords' >&2; exit 3;;
  *hang*) "$PYTHON" -Sc 'import os, time; os.setsid(); time.sleep(600)' & echo $! >> pids
    echo stuck; wait;;
  *nonsense*) head -c 3000000 /dev/zero; printf '\\377\\nbanana';;
  *silent*) echo 1;;
  *) echo "$row" | "$PYTHON" -S "$AGENT";;
esac
"""


def test_a_faulty_command_loses_only_its_own_rollout(train, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("AGENT", faulty_runs.faulty_agent.__file__)
    names = ["crash", "hang", "nonsense", "silent", "5"]
    rows = [{"prompt": name, "fault": None, "folder": "."} for name in names]
    sizes = {"prompts_per_step": 5, "group_size": 1, "algorithm": "klpo", "shuffle": False}
    run = train(agent_command=SCRIPT, data=rows, agent_timeout=2, **SMALL | sizes)
    assert [x.reward for x in run.watch.batches[0]] == [None] * 4 + [5]
    err = capsys.readouterr().err
    for part in ("status 3", r"last \x1b[2Jwords", "stuck", "banana", "never had a", "Row 2 of"):
        assert part in err
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_the_manual_trains_and_serves(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "how-to" / "agents.md").read_text()
    _, training, serving = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    exec(training.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder) + serving, {})
    steps = tiny.lines("runs/colours/metrics.jsonl")
    assert [step["reward/unscored"] for step in steps] == [0, 0]


def test_256_agents_of_which_a_tenth_go_wrong(tmp_path):
    faulty_runs.train(tmp_path, as_command=False, agents=256, steps=1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"agent": lambda prompt: 1}, "must take base_url and api_key"),
        ({"agent": lambda base_url, api_key, city: 1}, "needs the argument 'city'"),
        ({"agent": brief, "agent_command": "true"}, "agent_command would be ignored"),
        ({"agent": brief, "env": "a.py:B"}, "env would be ignored"),
        ({"agent": brief, "tools": print}, "tools would be ignored"),
        ({"agent": brief, "tokenizer": tiny.tokenizer(template=None)}, "no chat template"),
        ({"agent_timeout": 1}, "it needs agent or agent_command"),
    ],
)
def test_mistakes_are_refused(train, settings, cause):
    with pytest.raises(afterword.UsageError, match=cause):
        train(**settings)
