"""A whole method in one file, outside the package: clone the best completions of each group."""

import torch
from afterword.training.micro_batches import MicroBatcher
from pydantic import PositiveInt

from afterword.methods.common.online import OnlineSource, RolloutSetup
from afterword.methods.registry import ALGORITHMS, Algorithm
from afterword.rollouts.summary import by_group
from afterword.settings.online import OnlineSettings
from afterword.training.method import Learner, Method


class BestOfNSettings(OnlineSettings):
    """Best of N"""

    keep_best_n: PositiveInt = 1
    """Completions of each group that are cloned."""


class BestOfN(Learner):
    def __init__(self, policy, processes, count):
        self.policy, self.processes, self.count, self.cloned = policy, processes, count, 0

    def learn(self, trajectories, step, update):
        ranked = (sorted(group, key=lambda x: -x.reward) for group in by_group(trajectories))
        best = [trajectory for group in ranked for trajectory in group[: self.count]]
        batcher = MicroBatcher(best, self.policy, self.processes)
        tokens = torch.count_nonzero(batcher.mask)  # of the whole batch, however it is split

        def loss(indices, scores):
            return -scores.logprobs.sum() / tokens

        with update():
            batcher.backward(range(len(best)), loss, self.policy)
        self.cloned += len(best)
        return {"cloned": self.cloned}

    def state(self):
        return {"cloned": self.cloned}

    def restore(self, state):
        self.cloned = state["cloned"]


def build(settings, context):
    prompting = RolloutSetup(settings, context)
    learner = BestOfN(prompting.policy, context.processes, settings.keep_best_n)
    source = OnlineSource(settings, prompting)
    return Method(prompting.policy, source, learner, prompting.evaluation(), resolved={})


def register():
    ALGORITHMS["best_of_n"] = Algorithm(BestOfNSettings, f"{__name__}:build")
