"""A TextArena game for one player, as an environment. It needs `pip install textarena`.

afterword train --env examples/textarena/game.py:Game --data PROMPTS --chat --model M --out RUN
"""

import textarena


class Game:
    def reset(self, seed=None):
        self.game = textarena.make("GuessTheNumber-v0-raw")  # raw: each message is given once
        self.game.reset(num_players=1, seed=seed)
        return self.news(), {}

    def step(self, action):
        done, _ = self.game.step(action)
        return self.news(), self.game.close()[0][0] if done else 0.0, done

    def news(self):
        player, messages = self.game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender != player)
