"""Environments in Gymnasium's style."""

import random

import pytest

from afterword import UsageError


class Game:
    def reset(self, *, seed=None, options=None):
        self.secret, self.turns = random.Random(seed).randrange(10**6), 0
        return f"{self.secret}", {"suffix": "h?"}

    def step(self, action):
        self.turns += 1
        return "b", 0.5, False, self.turns == 2, {}


class Wrapper:
    def __init__(self):
        self.game = Game()

    def reset(self, seed=None, **options):
        return self.game.reset(seed=seed, **options)

    def step(self, action):
        return self.game.step(action)


def make():
    return Wrapper()


@pytest.mark.parametrize("env", [Game, make])
def test_a_group_plays_one_game_and_each_step_another(train, env):
    runs = [train(env=env, reward=None) for _ in range(2)]
    played, again = ([x for batch in run.watch.batches for x in batch] for run in runs)
    assert [x.prompt for x in played] == [x.prompt for x in again]
    games = [x.prompt.split("\n\n")[1] for x in played]
    assert len(set(games)) == 6 and all(len(set(games[n : n + 4])) == 1 for n in range(0, 24, 4))
    assert {(x.reward, x.finish, len(x.turns)) for x in played} == {(1.0, "length", 2)}
    assert [x["role"] for x in played[0].messages] == ["assistant", "environment", "assistant"]


def test_a_rows_seed_wins_and_a_chat_gains_the_observation(train):
    run = train(env=Game, reward=None, steps=1, chat=True, data=[{"prompt": "ab", "seed": 3}])
    content = f"ab\n\n{random.Random(3).randrange(10**6)}\nh?"
    assert run.watch.batches[0][0].prompt == [{"role": "user", "content": content}]


def test_what_is_not_a_text_environment_is_named(train, caplog):
    with pytest.raises(UsageError, match="function that returns an instance"):
        train(env=lambda: 3)

    class Numeric(Game):
        def step(self, action):
            return (3, 0.0, False, False, {}) if self.secret % 2 else super().step(action)

    train(env=Numeric, reward=None)
    assert "an observation must be text; found 3" in caplog.text
