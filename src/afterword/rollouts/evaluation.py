"""Score a model on held-out prompts."""

from collections.abc import Iterator

from afterword._support import seeds
from afterword.rollouts.collector import Collector
from afterword.rollouts.summary import Metrics, reward_interval, summarise
from afterword.trajectory import Trajectory

SAMPLES_PER_ROUND = 256  # what one reward call sees, and its time limit covers


def sample_all(collector: Collector, seed: int) -> Iterator[list[Trajectory]]:
    """Yield scored trajectories for all of a collector's prompts, a round at a time.

    Every evaluation draws the same random numbers, so two of them differ only by the model.
    """
    size = max(1, SAMPLES_PER_ROUND // collector.group_size) * collector.processes.size
    for start in range(0, len(collector.prompts), size):
        prompts = collector.prompts[start : start + size]
        yield collector.collect(prompts, (seed, seeds.EVALUATION), first_group=start)


def evaluation_metrics(trajectories: list[Trajectory]) -> Metrics:
    """Summarise held-out trajectories, with a confidence interval for the mean reward."""
    return {
        "reward/mean": None,
        "reward/interval": reward_interval(trajectories),
        **summarise(trajectories),
        "prompts": len({x.group for x in trajectories}),
        "samples": len(trajectories),
    }
