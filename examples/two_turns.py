"""Two turns on the engine: the model names a fruit, and is then paid for naming the same again.

The second turn continues from the ids of the first, and only the model's own tokens are trained.
The reward does not check for a fruit, so the model may settle on the word "fruit" itself.
"""

from statistics import fmean

import afterword

FIRST = "Name one fruit. Answer in one word."
SECOND = "Which fruit did you name? Answer in one word."
engine = afterword.Engine(model="HuggingFaceTB/SmolLM2-135M-Instruct", chat=True, lora_rank=8)


def reward(trajectory):
    first, second = (turn.text.strip(" .").lower() for turn in trajectory.turns)
    return float(first == second) + 0.25 * sum(len(x.split()) == 1 for x in (first, second))


for step in range(1, 16):
    answered = engine.sample([FIRST], group_size=16, max_new_tokens=6)
    episodes = engine.sample([engine.observe(x, SECOND) for x in answered], max_new_tokens=6)
    for episode in episodes:
        episode.reward = reward(episode)
    engine.forward_backward(episodes, afterword.policy_loss("dapo", episodes))
    engine.optim_step()
    if engine.rank == 0:
        replies = [turn.text for turn in episodes[0].turns]
        print(f"step {step}: reward {fmean(x.reward for x in episodes):.2f}, such as {replies}")
