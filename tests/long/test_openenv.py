"""`--env openenv:URL`, against a server from OpenEnv's own package."""

import json
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from statistics import mean

import httpx2
import pytest
from websockets.sync.client import connect

import afterword
from afterword.rollouts.episodes import openenv_way

PROGRAM = Path(__file__).parent / "programs" / "openenv_game.py"
GAME = {"reward": None, "data": [{"prompt": "?", "letters": "cd"}] * 8, "max_new_tokens": 1}


class Server:
    def __init__(self, capacity):
        self.capacity, self.port = capacity, 0

    def start(self):
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            self.port, fd = listener.getsockname()[1], listener.fileno()
            command = [sys.executable, PROGRAM, str(fd), str(self.capacity)]
            self.process = subprocess.Popen(command, pass_fds=[fd])
        self.url = f"http://127.0.0.1:{self.port}"
        self.counts()
        return self

    def counts(self):
        return httpx2.get(f"{self.url}/counts", timeout=120, trust_env=False).json()

    def kill(self):
        self.process.kill()
        self.process.wait()


def serving(capacity):
    server = Server(capacity).start()
    yield server
    server.kill()


@pytest.fixture(scope="module")
def roomy():
    yield from serving(6)


@pytest.fixture(scope="module")
def single():
    yield from serving(1)


def logged(run, name):
    lines = map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines())
    return [line.get(name) for line in lines]


def on_move(number, action, monkeypatch):
    """Do something when that move of a run is about to be sent."""
    moves, make = iter(range(10**6)), openenv_way.action_of

    def spied(*arguments):
        if next(moves) == number:
            action()
        return make(*arguments)

    monkeypatch.setattr(openenv_way, "action_of", spied)


def test_a_tiny_model_learns_the_game(roomy, train):
    rewards = []

    class UntilLearnt(afterword.Callback):
        def on_step(self, run, metrics):
            rewards.append(metrics["reward/mean"])
            if mean(rewards[-3:]) > 0.8:
                run.stop()

    sizes = {"steps": 80, "prompts_per_step": 8, "lr": 3e-3}
    train(env=f"openenv:{roomy.url}", callbacks=[UntilLearnt()], **GAME | sizes)
    print([round(x, 2) for x in rewards])
    assert mean(rewards[:3]) < 0.2
    assert mean(rewards[-3:]) > 0.8  # one that ignored the observations would get a half
    assert (roomy.counts()["most"], roomy.counts()["open"]) == (6, 0)


def test_a_server_with_one_session_is_not_crowded(single, train):
    before = single.counts()
    run = train(env=f"openenv:{single.url}", **GAME)
    episodes = [x for batch in run.watch.batches for x in batch]
    assert all(x.reward is not None and len(x.turns) == 2 for x in episodes)
    assert all(len({x.prompt for x in episodes[n : n + 4]}) == 1 for n in range(0, 24, 4))
    assert {x.prompt for x in episodes} <= {"?\n\nc", "?\n\nd"}
    counts = single.counts()
    assert (counts["resets"] - before["resets"], counts["most"], counts["open"]) == (24, 1, 0)
    assert counts["connections"] - before["connections"] == 24 + 2  # and two to find its capacity


def test_episodes_wait_for_another_client_for_longer_than_a_call_may_take(single, train):
    class Intruder(afterword.Callback):
        def on_start(self, run):
            stack = ExitStack()
            other = stack.enter_context(connect(f"ws://127.0.0.1:{single.port}/ws", proxy=None))
            other.send('{"type": "state"}')
            assert json.loads(other.recv())["type"] == "state"
            threading.Timer(3, stack.close).start()

    run = train(env=f"openenv:{single.url}", callbacks=[Intruder()], env_timeout=2, **GAME)
    assert all(x.reward is not None for batch in run.watch.batches for x in batch)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_every_session_is_closed_whatever_ends_the_run(error, roomy, train, monkeypatch):
    def fail(*_):
        assert roomy.counts()["open"] > 0
        if error is RuntimeError:
            raise error
        signal.raise_signal(
            signal.SIGINT
        )  # the first lets the step finish, and the second does not

    monkeypatch.setattr("afterword.rollouts.episodes.environment_way._Game.observe", fail)
    with pytest.raises(error):
        train(env=f"openenv:{roomy.url}", **GAME)
    assert roomy.counts()["open"] == 0


def test_killing_the_server_costs_episodes_and_no_step(roomy, train, monkeypatch):
    class Restart(afterword.Callback):
        def on_step(self, run, *_):
            if run.step == 3:
                roomy.start()

    on_move(24 + 14, roomy.kill, monkeypatch)  # in the second step, and it is down for the third
    run = train(env=f"openenv:{roomy.url}", steps=5, env_timeout=2, callbacks=[Restart()], **GAME)
    assert logged(run, "step") == [1, 2, 3, 4, 5]
    samples = map(json.loads, (run.folder / "samples.jsonl").read_text().splitlines())
    assert not any(x.get("notes", {}).get("crashed") for x in samples)  # the model is not blamed
    lost = logged(run, "episodes/failed")
    assert lost[0] == 0 and 0 < lost[1] < lost[2] and lost[3:] == [0, 0]
