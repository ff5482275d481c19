"""Rewards and environments that run in our own process."""

import asyncio
import json
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

import checkers
import pytest
import tiny
import torch
import transformers
from scoring import completion, score, scorer, totals

from afterword import UsageError
from afterword.data.table import Table
from afterword.rewards.reward import RewardBatch
from afterword.rollouts.episodes.calls import run_calls
from afterword.rollouts.episodes.environment import Environments
from afterword.rollouts.episodes.failures import Failure

POOLED = """
import multiprocessing
{imports}

def size(text):
    return len(text) * SCALE

def reward(completions):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map_async(size, completions).get(20)
"""


def environments(kind, row=None, seconds=20):
    table = Table("rows", [row or {"prompt": "p"}])
    return Environments(kind, table, seconds), table.rows


@pytest.mark.parametrize(
    ("file", "imports"),
    [("random.v2.py", "SCALE = 3"), ("tasks/code/check.py", "from ..shared import SCALE")],
)
def test_a_file_can_use_a_spawn_pool_and_relative_imports(tmp_path, file, imports):
    (tmp_path / "tasks/code").mkdir(parents=True)
    (tmp_path / "tasks/__init__.py").write_text("BASE = 2")
    (tmp_path / "tasks/shared.py").write_text("from . import BASE\nSCALE = BASE + 1")
    (tmp_path / file).write_text(POOLED.format(imports=imports))
    assert totals(f"{tmp_path / file}:reward", ["a", "bc"]) == [3, 6]


def test_a_file_is_imported_without_its_package_and_again_once_edited(tmp_path):
    (tmp_path / "__init__.py").write_text("import something_that_is_missing")
    for value in (1, 22):
        (tmp_path / "own.py").write_text(f"reward = lambda completions: [{value}]")
        assert totals(f"{tmp_path}/own.py:reward", ["a"]) == [value]


@pytest.mark.parametrize(
    ("source", "message"),
    [("from .gone import x", "No module named 'gone'"), ("raise SystemExit(0)", "SystemExit: 0")],
)
def test_a_file_that_fails_to_import_is_named(tmp_path, source, message):
    (tmp_path / "own.py").write_text(source)
    with pytest.raises(UsageError, match=f"Cannot import .*own.py.*{message}"):
        score(f"{tmp_path}/own.py:reward")


@pytest.mark.parametrize(
    "name",
    [
        "backtracking",
        "huge_power",
        "thread_pool",
        "bare_except",
        "nested_bare_excepts",
        "swallows_and_returns",
    ],
)
def test_the_time_limit_ends_a_hang(name):
    handler, tracer = signal.getsignal(signal.SIGVTALRM), sys.gettrace()
    checkers.released.clear()
    with pytest.raises(UsageError, match=f"{name} timed out"):
        score(f"checkers:{name}", reward_timeout=0.1)
    checkers.released.set()
    assert (signal.getsignal(signal.SIGVTALRM), sys.gettrace()) == (handler, tracer)
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


def test_a_coroutine_that_never_awaits_does_not_block_later_ones():
    async def prompt(completions):
        return [1] * 4

    checkers.released.clear()
    try:
        with pytest.raises(UsageError, match="never_awaits timed out"):
            score(checkers.never_awaits, reward_timeout=0.1)
        assert totals(prompt, reward_timeout=5) == [1] * 4
    finally:
        checkers.released.set()


def has_default_alarm():
    return signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL


def test_a_forked_child_does_not_keep_the_time_limits_handler():
    def reward(completions):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return [pool.apply(has_default_alarm)]

    assert totals(reward, ["a"]) == [1]


@pytest.mark.parametrize(
    "error", [SystemExit(0), KeyboardInterrupt(), GeneratorExit(), asyncio.CancelledError()]
)
def test_no_exception_gets_past_as_itself(error, tmp_path):
    def leaves(completions=None, action=None):
        os.chdir(tmp_path)
        raise error

    async def leaves_later(solution_str):
        leaves()

    class Leaves:
        def reset(self):
            leaves()

        step = leaves

    folder, kind = Path.cwd(), type(error).__name__
    for reward in (leaves, leaves_later):
        with pytest.raises(UsageError, match=f"{reward.__name__} raised {kind}"):
            score(reward, reward_timeout=5)
    pool, rows = environments(Leaves)
    (failure,) = run_calls([pool.reset(rows[0], 0, [])])
    assert f"Leaves raised {kind}" in failure.reason
    assert Path.cwd() == folder


def test_a_forked_child_that_exits_ends_there():
    def reward(completions):
        if not (child := os.fork()):
            sys.exit()
        return [os.waitpid(child, 0)[1]]

    parent = os.getpid()
    try:
        assert totals(reward, ["a"]) == [0]
    finally:
        if os.getpid() != parent:
            os._exit(7)


def test_a_real_ctrl_c_stays_one():
    with pytest.raises(KeyboardInterrupt):
        score(lambda completions: signal.raise_signal(signal.SIGINT))


def test_an_advantage_function_that_exits_is_named(train):
    def leaves(rewards):
        sys.exit()

    with pytest.raises(UsageError, match="leaves failed: SystemExit"):
        train(advantage_function=leaves)


def test_a_reward_that_changes_folder_does_not_move_the_run(tmp_path, monkeypatch):
    def wanders(completions):
        os.chdir("elsewhere")
        return tiny.noise(completions)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    tiny.train("run", reward=wanders)
    assert Path.cwd() == tmp_path and (tmp_path / "run/model").is_dir()


def test_rewards_and_environments_get_copies():
    def row():
        prompt = [{"role": "user", "content": "q"}]
        return {"prompt": prompt, "answer": ["a"], "extra_info": {"tests": [1]}, "lock": lock}

    def trl(prompts, answer, **others):
        prompts[0].append({"role": "assistant", "content": "x"})
        prompts[0][0]["content"] = "changed"
        answer[0].clear()
        return [len(prompts[1]), others["lock"][0] is lock]

    def verl(solution_str, ground_truth, extra_info):
        return extra_info["tests"].pop() + len(ground_truth.pop())

    class Keeps:
        def reset(self, prompt):
            self.messages = prompt
            return prompt

        def step(self, action):
            self.messages.clear()
            return "", 0, True

    lock = threading.Lock()
    given = row()
    assert totals([trl, verl], ["a", "b"], given) == [3, 3]
    pool, rows = environments(Keeps, given)
    made = []
    (prompt,) = run_calls([pool.reset(rows[0], 0, made)])
    (environment,) = made
    run_calls([pool.step(environment, "a")])
    assert given == row() and prompt == row()["prompt"]


def test_what_users_code_prints_goes_to_standard_error(cli, model_folder):
    Path("loud.py").write_text(
        "print('importing')\n"
        "async def reward(completions):\n"
        "    print('scoring')\n"
        "    return [1] * len(completions)\n"
        "class Env:\n"
        "    reset = lambda self: print('resetting')\n"
        "    step = lambda self, action: ('', 0, True)\n"
    )
    flags = f"--model {model_folder} --data prompts.jsonl --max-new-tokens 2"
    status, out, err = cli("eval", *flags.split(), "--reward=loud.py:reward", "--env=loud.py:Env")
    assert status == 0 and json.loads(out)["reward/mean"] == 1
    assert all(word in err for word in ("importing", "scoring", "resetting"))


def test_so_does_what_its_child_processes_print(capfd):
    score(lambda completions: [os.system("echo child")], ["a"])
    os.write(1, b"ours")
    assert capfd.readouterr() == ("ours", "child\n")


def test_a_lone_surrogate_fails_only_its_episode():
    class Echo:
        def reset(self):
            pass

        def step(self, action):
            return action, 0, False

    pool, _ = environments(Echo)
    bad, good = run_calls([pool.step(Echo(), action) for action in ("a\udc80", "a")])
    assert isinstance(bad, Failure) and "surrogate" in bad.reason and good.observation == "a"


def test_trainer_state_has_the_epoch():
    def reward(completions, trainer_state):
        assert trainer_state.num_train_epochs == 3 and trainer_state.is_world_process_zero
        return [trainer_state.epoch]

    table = Table("rows", [{"prompt": "p"}])
    batch = RewardBatch([completion(table, 0, "a")], step=4, steps=10, epochs=2.5)
    assert scorer(reward, table).score(batch)[0].total == 1


def test_a_live_classifier_scores_as_its_folder_does(tmp_path):
    config = tiny.model(num_labels=1).config
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    live = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, dtype=torch.float32
    )
    assert totals(live) == pytest.approx(totals(f"model:{tmp_path}"))


def test_a_reward_is_told_the_epoch(train):
    seen = []

    def reward(completions, trainer_state):
        seen.append(trainer_state.epoch)
        return tiny.noise(completions)

    train(reward=reward, steps=3)  # of three prompts each, out of six
    assert seen == [0, 0.5, 1]


def test_a_loss_that_exits_is_named(train):
    def quitter(logprobs):
        sys.exit(0)

    with pytest.raises(UsageError, match=r"loss quitter failed.*SystemExit"):
        train(loss=quitter)
