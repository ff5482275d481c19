"""An environment is closed, whatever ends its episode or the run."""

import asyncio
import signal
import sqlite3
import threading

import pytest

import afterword

paces = pytest.mark.parametrize("lock_step", [True, False])


def recorded(act=lambda: None):
    """Make an environment that ends as its prompt says, and lists of those made and closed."""
    made, closed = [], []

    class Game:
        def __init__(self):
            made.append(self)
            self.database = sqlite3.connect(":memory:")  # can be closed on one thread only

        def reset(self, prompt):
            self.prompt = prompt
            if prompt == "reset":
                raise KeyError(prompt)

        def step(self, action):
            act()
            if self.prompt == "step":
                raise KeyError(action)
            if self.prompt == "outage":
                raise RuntimeError from ConnectionRefusedError()
            return "a " * 5_000_000 if self.prompt == "huge" else "?", 1, self.prompt == "done"

        def close(self):
            self.database.close()
            closed.append(self)

    return Game, made, closed


def evaluate(model_folder, data, **settings):
    return afterword.evaluate(model=model_folder, data=data, max_new_tokens=2, **settings)


@paces
@pytest.mark.parametrize("is_async", [False, True])
def test_every_instance_is_closed_once(model_folder, lock_step, is_async):
    game, made, closed = recorded()

    class AsyncGame(game):
        async def close(self):
            await asyncio.sleep(0)
            closed.append(self)

    env = (lambda: AsyncGame()) if is_async else game
    evaluate(model_folder, ["done", "limit", "reset", "step"], env=env, lock_step=lock_step)
    assert len(made) >= 4 and sorted(map(id, closed)) == sorted(map(id, made))


@paces
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_closes_the_episodes_under_way(model_folder, lock_step, number):
    first = threading.Lock()

    def send():
        if first.acquire(blocking=False) and signal.getsignal(number) != signal.SIG_DFL:
            signal.pthread_kill(threading.main_thread().ident, number)

    game, made, closed = recorded(send)
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # as if not under nohup
    try:
        with pytest.raises((KeyboardInterrupt, SystemExit)) as ending:
            evaluate(model_folder, ["a", "b", "c"], env=game, lock_step=lock_step)
    finally:
        left = signal.signal(signal.SIGHUP, earlier)
    assert number == signal.SIGINT or ending.value.code == 128 + number
    assert len(closed) == len(made) == 3 and left == signal.SIG_DFL


@paces
def test_a_close_that_fails_is_named_and_costs_no_episode(model_folder, lock_step, caplog):
    class Stubborn(recorded()[0]):
        def close(self):
            raise OSError("busy")

    metrics = evaluate(model_folder, ["done"], env=Stubborn, lock_step=lock_step)
    assert metrics["reward/mean"] == 1
    assert "could not be closed: Stubborn raised OSError: busy" in caplog.text


def test_only_a_crash_at_an_action_is_marked_and_a_huge_observation_is_named(train, caplog):
    data = ["reset", "step", "outage", "huge", "done"]
    sizes = {"steps": 1, "prompts_per_step": 5, "group_size": 1, "shuffle": False}
    run = train(env=recorded()[0], reward=None, data=data, algorithm="klpo", **sizes)
    episodes = dict(zip(data, run.watch.batches[0], strict=True))
    assert [name for name, x in episodes.items() if x.notes.get("crashed")] == ["step"]
    assert episodes["step"].action_ids
    assert (episodes["huge"].finish, episodes["huge"].reward) == ("length", 1)
    assert "Game.step returned 10,000,000 characters" in caplog.text
