"""A whole method in one file, outside the package: clone the best completions of each group."""

from pydantic import PositiveInt

from afterword.methods.common.online import OnlineSource
from afterword.methods.common.setup import RolloutSetup
from afterword.methods.registry import ALGORITHMS, Algorithm
from afterword.rollouts.summary import by_group
from afterword.settings.online import OnlineSettings
from afterword.training.method import Learner, Method


class BestOfNSettings(OnlineSettings):
    """The settings of best-of-N cloning."""

    title = summary = "Best of N"

    keep_best_n: PositiveInt = 1
    """Completions of each group that are cloned."""


class BestOfN(Learner):
    def __init__(self, engine, count):
        self.engine, self.count, self.cloned = engine, count, 0

    def learn(self, trajectories, step):
        ranked = (sorted(group, key=lambda x: -x.reward) for group in by_group(trajectories))
        best = [trajectory for group in ranked for trajectory in group[: self.count]]
        tokens = sum(len(trajectory.action_ids) for trajectory in best)
        self.engine.forward_backward(best, lambda _, logprobs: -logprobs.sum() / tokens)
        self.engine.optim_step()
        self.cloned += len(best)
        return {"cloned": self.cloned}

    def state(self):
        return {"cloned": self.cloned}

    def restore(self, state):
        self.cloned = state["cloned"]


def build(settings, context):
    setup = RolloutSetup(settings, context)
    learner = BestOfN(context.engine, settings.keep_best_n)
    source = OnlineSource(settings, setup)
    return Method(setup.policy, source, learner, setup.evaluation(), resolved={})


def register():
    ALGORITHMS["best_of_n"] = Algorithm(BestOfNSettings, f"{__name__}:build")
