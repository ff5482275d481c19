"""What the rewards of all tables and tasks share: reward models, and worker processes."""

from functools import cache, partial

import torch

from afterword.errors import UsageError
from afterword.rewards.reward import Reward
from afterword.rewards.workers import Workers


class SharedByRewards:
    """Each reward model, loaded once, and one pool of workers, started if a reward needs it."""

    def __init__(self, device: torch.device, workers: int) -> None:
        self.device = device
        self.classifier = cache(partial(_classifier, device=device))
        self._count = workers
        self._workers: Workers | None = None

    def workers_for(self, rewards: list[Reward]) -> Workers | None:
        if not self._count or all(reward.is_local for reward in rewards):
            return None
        self._workers = self._workers or Workers(self._count)
        return self._workers

    def check_workers_are_used(self) -> None:
        """Refuse `reward_workers` if none of the rewards that were loaded goes to a worker."""
        if self._count and not self._workers:
            raise UsageError(
                "reward_workers would be ignored: environments, and the rewards model:, "
                "judge:, code and memory, are run by this process."
            )


def _classifier(source: object, device: torch.device) -> Reward:
    """Load a reward model from NAME[:LABEL], or wrap a live one."""
    from afterword.rewards.classifier import Classifier  # imports transformers

    classifier = Classifier(source, device)
    return Reward(classifier.name, classifier, is_local=True, is_blind=True)
