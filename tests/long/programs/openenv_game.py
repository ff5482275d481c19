"""Serve a game with OpenEnv's own server: say back each of two letters.

Its arguments are the descriptor of a bound socket, and the most sessions.
"""

import random
import sys

import uvicorn
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State

COUNTS = {"open": 0, "most": 0, "resets": 0, "connections": 0}


class Say(Action):
    text: str


class Shown(Observation):
    text: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    is_begun = False

    def reset(self, seed=None, episode_id=None, letters="ab"):
        self.left, self.is_begun = random.Random(seed).choices(letters, k=2), True
        COUNTS["open"] += 1
        COUNTS["resets"] += 1
        COUNTS["most"] = max(COUNTS["most"], COUNTS["open"])
        return Shown(text=self.left[0])

    def step(self, action):
        reward = 0.5 * (action.text == self.left.pop(0))
        return Shown(text="".join(self.left[:1]), reward=reward, done=not self.left)

    @property
    def state(self):
        return State()

    def close(self):
        COUNTS["open"] -= self.is_begun
        self.is_begun = False


app = create_fastapi_app(Game, Say, Shown, max_concurrent_envs=int(sys.argv[2]))
app.get("/counts")(lambda: COUNTS)


async def counted(scope, receive, send):
    COUNTS["connections"] += scope["type"] == "websocket"
    await app(scope, receive, send)


uvicorn.run(counted, fd=int(sys.argv[1]), log_level="critical")
