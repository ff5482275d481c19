"""A tracker finishes the run that it opened, and no other."""

import sys
from types import SimpleNamespace

import pytest


class Wandb:
    """wandb as it behaves in a notebook, where `init` by default finishes an open run."""

    __name__, run = "wandb", None

    def init(self, reinit="default", **_):
        if self.run is None or reinit != "return_previous":
            self.run = SimpleNamespace(step=0, logged=[])
        return self.run

    def log(self, numbers, step=None):
        if step is None or step >= self.run.step:  # it drops what comes late
            self.run.logged.append(numbers)

    def finish(self):
        self.run = None


def test_wandb(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", client := Wandb())
    train(trackers="wandb", steps=1)
    assert client.run is None
    callers = client.init()
    callers.step = 500
    run = train(trackers="wandb")
    assert client.run is callers and [x["afterword/step"] for x in callers.logged] == [1, 2]
    assert not (run.folder / "trackers.json").exists()


@pytest.mark.parametrize("is_finished", [False, True])
def test_trackio(train, monkeypatch, is_finished):
    """Its `init` always finishes an open run, and `Run.finish` leaves that run the current one."""
    calls, callers = [], SimpleNamespace(_stop_flag=SimpleNamespace(is_set=lambda: is_finished))
    client = SimpleNamespace(__name__="trackio")
    for name in ("init", "log", "finish"):
        setattr(client, name, lambda *_, called=name, **__: calls.append(called))
    monkeypatch.setitem(sys.modules, "trackio", client)
    state = SimpleNamespace(current_run=SimpleNamespace(get=lambda: callers))
    monkeypatch.setitem(sys.modules, "trackio.context_vars", state)
    train(trackers="trackio", steps=1)
    assert calls == (["init", "log", "finish"] if is_finished else ["log"])
