"""The settings of methods that sample and score their own completions."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from afterword.errors import UsageError
from afterword.settings.base import Settings, needs
from afterword.settings.data import DataSettings
from afterword.settings.episodes import EpisodeSettings
from afterword.settings.model import ModelSettings
from afterword.settings.reward import RewardSettings
from afterword.settings.run import RunSettings
from afterword.settings.sampling import SamplingSettings, ThinkingSettings
from afterword.settings.server import MOST_TEMPERATURE, ServerSettings
from afterword.settings.tasks import TaskSpec, WithTasks
from afterword.settings.training import HeldOutScore, TrainSettings


class GroupSettings(Settings):
    """How many completions a prompt gets, and when they are sampled."""

    title = "Online training"

    group_size: PositiveInt = 8
    """Completions for each prompt."""
    overlong_buffer: NonNegativeInt = 0
    """DAPO's length penalty: over this many tokens before the limit, the reward falls by 1."""
    max_lag: NonNegativeInt = 0
    """Sample up to this many steps ahead, so that training goes on while rollouts wait."""
    eval_samples: PositiveInt = 1
    """Completions for each held-out prompt."""
    eval_temperature: NonNegativeFloat | None = None
    """The temperature on held-out prompts. By default that of training; 0 is greedy."""


class KLSettings(Settings):
    """The penalty for leaving the starting model."""

    title = "Online training"

    kl_coef: NonNegativeFloat | None = None
    """The weight of the KL penalty from the starting model. By default the algorithm's own."""
    think_kl_weight: NonNegativeFloat = 1.0
    """Multiplies the KL penalty inside thinking spans."""


class TaskSettings(Protocol):
    """The sections that say how rows are played and scored, in any command that does so."""

    @property
    def policy(self) -> ModelSettings: ...
    @property
    def inputs(self) -> DataSettings: ...
    @property
    def sampling(self) -> SamplingSettings: ...
    @property
    def thinking(self) -> ThinkingSettings: ...
    @property
    def rewards(self) -> RewardSettings: ...
    @property
    def episodes(self) -> EpisodeSettings: ...


class RolloutSettings(TaskSettings, Protocol):
    """Those sections, in a command that goes through the rows step by step."""

    @property
    def run(self) -> RunSettings: ...
    @property
    def groups(self) -> GroupSettings: ...
    def by_task(self) -> Sequence[TaskSpec["RolloutSettings"]]: ...


class OnlineSettings(TrainSettings, WithTasks):
    """The settings that every online method starts from."""

    samples = True
    without: ClassVar[tuple[str, ...]] = ("top_k", "top_p")

    sampling: SamplingSettings
    thinking: ThinkingSettings
    rewards: RewardSettings
    episodes: EpisodeSettings
    groups: GroupSettings
    kl: KLSettings
    servers: ServerSettings

    @property
    def held_out_score(self) -> HeldOutScore:
        counted = [task.settings for task in self.by_task() if task.weight]
        is_checked = any(x.rewards.eval_reward and x.run.eval_data is not None for x in counted)
        return HeldOutScore("check/mean" if is_checked else "reward/mean", higher_is_better=True)

    @property
    def tables(self) -> dict[str, Any]:
        if not self.mixture.tasks:
            return super().tables
        return {
            task.table_name(role): source
            for task in self.by_task()
            for role, source in task.settings.tables.items()
        }

    @property
    def is_scored(self) -> bool:
        """Whether anything gives samples a reward, in any task."""
        return any(x.settings.rewards.reward or x.settings.episodes.pays for x in self.by_task())

    def implied(self) -> dict[str, Any]:
        # Timing matters under a lag anyway, and only so do an episode's calls share a thread.
        is_free = self.groups.max_lag and not self.was_given("lock_step")
        return {"lock_step": False} if is_free else {}

    def check(self) -> None:
        self.sampling.check_can_train()
        hottest = max(self.sampling.temperature, self.groups.eval_temperature or 0)
        if self.servers.server and hottest > MOST_TEMPERATURE:
            raise UsageError(f"A server takes a temperature of at most {MOST_TEMPERATURE:g}.")

    def unused(self) -> dict[str, str]:
        own = "sampling in this process, with no server", "kv_cache_gb", "gather_for_sampling"
        return (
            super().unused()
            | self.episodes.unused_beside(self.rewards)
            | needs(not self.servers.server, *own)
        )
