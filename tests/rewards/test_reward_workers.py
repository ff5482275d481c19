import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import tiny
from scoring import completion, score, scorer

import afterword
from afterword import UsageError
from afterword.data.table import Table
from afterword.rewards.reward import RewardBatch

# Each call leaves the ids of its process, a child in a session of its own, and an orphan.
FAMILY = """
import os, subprocess, sys, threading
from pathlib import Path
import checkers

lock = threading.Lock()  # cannot be pickled

def family(completions):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    orphan = subprocess.check_output("sleep 600 >/dev/null 2>&1 & echo $!", shell=True)
    with lock, Path(__file__).with_name("pids").open("a") as file:
        print(os.getpid(), child.pid, int(orphan), file=file)
    return ["torch" in sys.modules] * len(completions)

def hangs(completions):
    family(completions)
    checkers.native_loop(completions)
"""


@pytest.fixture
def family(tmp_path):
    (tmp_path / "family.py").write_text(FAMILY)
    return tmp_path / "family.py"


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(family):
    pids = [int(pid) for pid in family.with_name("pids").read_text().split()]
    assert pids and os.getpid() not in pids
    eventually(lambda: not any(map(is_running, pids)))


def test_every_kind_of_reward_scores_as_it_does_without_workers(capfd):
    bonus = 0.5

    def ranks(completions, prompts, log_metric, log_extra):
        print("ranking")
        log_metric("bonus", bonus)
        log_extra("upper", [text.upper() for text in completions])
        pairs = list(zip(prompts, completions, strict=True))
        return [sum(q == p and other < text for q, other in pairs) for p, text in pairs]

    async def waiting(completions, trainer_state):
        await asyncio.sleep(0)
        return [trainer_state.global_step] * len(completions)

    def verl(solution_str, ground_truth):
        return {"score": bonus} | ({"hit": 1} if solution_str == ground_truth else {})

    def batched(solution_strs):
        return [None if text == "1" else len(text) for text in solution_strs]

    rewards = [ranks, waiting, verl, batched, "math", "exact", "regex:2"]
    rewards.append(lambda completions: [bonus] * len(completions))
    table = Table("rows", [{"prompt": f"p{row}", "answer": str(row)} for row in range(11)])
    completions = [completion(table, row, text) for row in range(11) for text in "312"]
    here, there = (
        scorer(rewards, table, reward_workers=count).score(RewardBatch(completions, 7))
        for count in (0, 2)
    )
    assert here == there and [x.parts["ranks"] for x in there] == [2, 0, 1] * 11
    assert capfd.readouterr().out == ""


def test_workers_score_at_the_same_time(tmp_path):
    def meets(solution_str):
        (tmp_path / solution_str).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        return os.getpid()

    first, second = score(meets, ["a", "b"], reward_workers=2, reward_timeout=20)
    assert first.total != second.total


@pytest.mark.parametrize(
    "name", ["backtracking", "huge_power", "thread_pool", "bare_except", "never_awaits"]
)
def test_a_hanging_checker_is_killed(name):
    with pytest.raises(UsageError, match=f"{name} timed out"):
        score(f"checkers:{name}", reward_workers=1, reward_timeout=0.1)


def test_the_time_limit_leaves_no_process(family):
    with pytest.raises(UsageError, match="hangs timed out") as _held:
        score(f"{family}:hangs", reward_workers=2, reward_timeout=2)
    assert_all_end(family)


def test_a_hang_keeps_the_finished_steps(tmp_path):
    def late(completions, trainer_state):
        sum(range(10**15 if trainer_state.global_step == 2 else 0))
        return [len(text) for text in completions]

    with pytest.raises(UsageError, match="late timed out"):
        tiny.train(tmp_path / "run", reward=late, steps=4, reward_workers=2, reward_timeout=2)
    assert (tmp_path / "run/checkpoints/step-000002").is_dir()


def test_a_run_and_an_evaluation_import_no_torch_and_leave_no_process(family, train, model_folder):
    given = {"reward": f"{family}:family", "reward_workers": 2, "max_new_tokens": 2}
    run = train(**given, eval_data=tiny.PROMPTS[:2])
    assert run.metrics["reward/mean"] == 0
    assert_all_end(family)
    assert afterword.evaluate(model=model_folder, data=tiny.PROMPTS, **given)["reward/mean"] == 0
    assert_all_end(family)


def test_workers_end_with_their_scope_though_something_still_holds_them(family):
    from afterword.rewards.workers import closing_workers

    table = Table("rows", [{"prompt": "p"}])
    with closing_workers():
        held = scorer(f"{family}:family", table, reward_workers=1)
        held.score(RewardBatch([completion(table, 0, "a")]))
    assert_all_end(family)


def test_a_script_needs_no_guard_and_its_death_leaves_no_process(family):
    script = family.with_name("script.py")
    script.write_text(f"""
import multiprocessing
from scoring import totals

def size(text):
    return len(text)

def pooled(completions):
    with multiprocessing.Pool(1) as pool:
        return pool.map(size, completions)

print(totals(pooled, ["a", "bc"], reward_workers=1), flush=True)
totals("{family}:hangs", reward_workers=1)
""")
    folders = [
        Path(__file__).parents[1],
        Path(tiny.__file__).parent,
        Path(afterword.__file__).parents[1],
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, env=environment) as run:
        try:
            assert json.loads(run.stdout.readline()) == [1, 2]
            pids = family.with_name("pids")
            eventually(lambda: pids.exists() and pids.read_text())
            helpers = [child.pid for child in psutil.Process(run.pid).children()]
        finally:
            run.kill()
    assert_all_end(family)
    eventually(lambda: not any(map(is_running, helpers)))


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions: {}["key"], r"raised KeyError.*, line \d+"),
        (lambda completions: sys.exit(), "raised SystemExit"),
        (lambda completions: os._exit(0), "ended its worker's process"),
        (lambda solution_str: "1", "Row 1 of rows: the reward <lambda> returned '1'"),
        (lambda solution_str: {"score": 1, "x": threading.Lock()}, "cannot run in a worker"),
    ],
)
def test_a_failure_in_a_worker_names_the_reward(reward, message):
    with pytest.raises(UsageError, match=message):
        score(reward, reward_workers=1)


def test_what_workers_cannot_serve_is_refused_at_the_start():
    table, lock = Table("rows", [{"prompt": "p"}]), threading.Lock()
    with pytest.raises(UsageError, match=r"cannot be sent to a worker.*FILE\.py"):
        scorer(lambda completions: [lock.locked()], table, reward_workers=1)
    with pytest.raises(UsageError, match="reward_workers would be ignored"):
        scorer([], table, is_needed=False, reward_workers=1)
