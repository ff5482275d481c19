"""Replies as OpenEnv's actions, and its observations as text. tests/long has a real server."""

import socket

import pytest

from afterword import UsageError
from afterword.rollouts.episodes.openenv_way import action_of, observation_text

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("fields", "required", "reply", "action"),
    [
        ({"code": TEXT}, [], ' {"a": 1}', {"code": ' {"a": 1}'}),
        ({"code": TEXT, "tries": NUMBER}, ["code"], "x", {"code": "x"}),
        ({"move": NUMBER}, [], " 3\n", {"move": 3}),
        ({"move": NUMBER}, [], '{"move": 3}', {"move": 3}),
        ({"way": {"enum": ["up"]}}, [], "up\n", {"way": "up"}),
        ({"x": NUMBER, "y": NUMBER}, ["x", "y"], 'So {"x": 1, "y": 2}.', {"x": 1, "y": 2}),
    ],
)
def test_a_reply_becomes_an_action(fields, required, reply, action):
    schema = {"properties": {"metadata": {}} | fields, "required": required}
    assert action_of(reply, schema) == action


def test_an_action_of_several_fields_needs_an_object():
    with pytest.raises(ValueError, match="with the fields x, y"):
        action_of("1 2", {"properties": {"x": NUMBER, "y": NUMBER}})


def test_an_observation_never_shows_its_metadata():
    assert observation_text({"text": "Go.", "metadata": {"secret": 3}}) == "Go."
    assert (
        observation_text({"board": [0], "turn": 0, "metadata": {}}) == '{"board": [0], "turn": 0}'
    )


def test_a_wrong_address_is_refused_before_any_step(train):
    with socket.socket() as unused:  # bound, and not listening
        unused.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unused.getsockname()[1]}"
        causes = {f"http://{host}": "No OpenEnv server answers", host: "openenv:http://HOST:PORT"}
        for url, cause in (causes | {f"http://me:key@{host}": "password"}).items():
            with pytest.raises(UsageError, match=cause):
                train(env=f"openenv:{url}", reward=None)
        with pytest.raises(UsageError, match="lock_step would be ignored"):
            train(env=f"openenv:http://{host}", lock_step=True)
