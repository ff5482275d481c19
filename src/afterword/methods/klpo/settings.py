"""The settings of KLPO, and of collecting rollouts for it."""

from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from afterword._support import choices
from afterword.errors import UsageError
from afterword.settings.base import Settings, all_but, needs
from afterword.settings.data import DataSettings
from afterword.settings.episodes import EpisodeSettings
from afterword.settings.model import ModelSettings
from afterword.settings.online import GroupSettings, OnlineSettings
from afterword.settings.optimizer import STEERED_SHARE, LoraSettings
from afterword.settings.reward import RewardSettings
from afterword.settings.run import RunSettings
from afterword.settings.sampling import SamplingSettings, ThinkingSettings
from afterword.settings.tasks import WithTasks
from afterword.settings.teacher import TeacherSettings
from afterword.settings.types import PATH, NameOrObject

# The defaults where `updates_per_batch` is above 1.
_REPLAY_DEFAULTS = {
    "klpo_route": "sequence",
    "baseline": "leave_one_out",
    "normalize_advantages": True,
    "klpo_beta": "auto",
    "klpo_beta_decay": True,
}
_SAMPLING_ONLY = "data record updates_per_batch overlong_buffer temperature max_lag"
_PROMPTING = """env reward reward_weights reward_timeout reward_workers header prompt_column chat
system_prompt stop chat_template_kwargs max_new_tokens max_prompt_tokens long_prompts tools
agent agent_command server kv_cache_gb gather_for_sampling"""


class RecordSettings(Settings):
    """What is kept of the sampler's distribution, and how the loss uses it."""

    title = "KLPO"

    klpo_route: choices.Route = "token"
    """Whether the loss weights each token by its own log-ratio, or each whole completion. With
    replay, the default is `sequence`."""
    correction: choices.Correction | None = None
    """How the score is centred. By default `moment` where the output head is frozen, as under
    LoRA; else `full` with replay, and `stratified_safe` without."""
    budget: PositiveInt | None = None
    """Ids per token for `stratified_safe`, `mc` and `topk`. By default 32."""
    head_size: NonNegativeInt | None = None
    """How many of those ids `stratified_safe` takes exactly. By default the safest number."""
    record: choices.RecordKind | None = None
    """What is kept of the sampler's distribution. By default the smallest that stays unbiased."""

    @property
    def sizes_draws(self) -> bool:
        """Whether the user has said how many ids to draw, or to take exactly."""
        return self.budget is not None or self.head_size is not None


class RegressionSettings(Settings):
    """KLPO's loss, and its replay."""

    title = "KLPO"

    klpo_beta: PositiveFloat | Literal["auto"] = 0.1
    """The weight of the KL penalty towards each rollout's own sampler. With replay, the default is
    `auto`, which is lower the more entropy a completion has."""
    klpo_beta_decay: bool = False
    """Divide klpo_beta by 1 plus a rollout's age in steps, so that old rollouts do not pull the
    policy back. With replay, it is on by default."""
    baseline: choices.Baseline = "none"
    """What is subtracted from the reward. It changes the gradient's variance alone. With replay,
    the default is `leave_one_out`."""
    normalize_advantages: bool = False
    """Divide each batch's advantages by their root mean square, so that klpo_beta does not depend
    on the reward's scale. With replay, it is on by default."""
    updates_per_batch: PositiveInt = 1
    """The first update is on the fresh batch, and the rest on batches from the replay buffer."""
    buffer_size: PositiveInt = 1024
    """The most rollouts in the buffer."""
    max_age: NonNegativeInt = 4
    """Steps that a rollout stays in the buffer. With `hidden` records, each keeps a head."""
    max_reuse: PositiveInt = 16
    """The most updates that one rollout takes part in."""
    max_sampler_kl: PositiveFloat = 0.5
    """Replay stops where KL(sampler || policy), per token, passes this."""
    rollouts: Annotated[NameOrObject, PATH] = None
    """Train from this store, made by `afterword collect`, and sample nothing."""


class KLPOSettings(OnlineSettings):
    """The settings of KLPO."""

    summary = "KL-Regularized Policy Optimization: one rollout a prompt, fresh or stored"
    steers_lr, lr_share, required = True, STEERED_SHARE, ()

    records: RecordSettings
    klpo: RegressionSettings
    teaching: TeacherSettings

    @property
    def updates_per_step(self) -> int:
        return self.klpo.updates_per_batch

    def implied(self) -> dict[str, Any]:
        replay = dict(_REPLAY_DEFAULTS) if self.klpo.updates_per_batch > 1 else {}
        if (self.records.correction, self.records.budget) == ("mc", 1):
            replay.pop("klpo_route", None)  # too few draws for the sequence route
        return super().implied() | {k: x for k, x in replay.items() if not self.was_given(k)}

    def check(self) -> None:
        super().check()
        correction, record = self.records.correction, self.records.record
        is_servable = correction in ("topk", "binary") and record in (None, "sparse")
        if self.servers.server and self.klpo.rollouts is None and not is_servable:
            raise UsageError(
                "KLPO's unbiased corrections need the sampler's whole distribution, and a server "
                "gives only its likeliest tokens. Give --correction topk, with no other record, or "
                "leave server out."
            )

    def unused(self) -> dict[str, str]:
        online, evaluates = self.klpo.rollouts is None, self.run.eval_data is not None
        replays = self.klpo.updates_per_batch > 1
        return (
            super().unused()
            | needs(online and replays, "updates_per_batch above 1", "buffer_size", "max_age")
            | needs(not online or replays, "replay or a store", "max_reuse", "max_sampler_kl")
            | needs(online, "sampling, not a store", *_SAMPLING_ONLY.split())
            | needs(online or evaluates, "data or eval_data", *_PROMPTING.split())
        )


class CollectSettings(WithTasks):
    """The settings of `collect`."""

    required, defaults = ("data",), {"algorithm": "klpo"}
    without = (
        *all_but(RunSettings, "out", "algorithm", "steps", "prompts_per_step", "shuffle", "quiet"),
        *all_but(GroupSettings, "group_size", "overlong_buffer"),
        *all_but(LoraSettings, "lora_rank"),
        "eval_reward",
        "top_k",
        "top_p",
    )

    policy: ModelSettings
    inputs: DataSettings
    run: RunSettings
    sampling: SamplingSettings
    thinking: ThinkingSettings
    rewards: RewardSettings
    episodes: EpisodeSettings
    groups: GroupSettings
    records: RecordSettings
    lora: LoraSettings

    def unused(self) -> dict[str, str]:
        return self.inputs.unused_header() | self.episodes.unused_beside(self.rewards)

    def check(self) -> None:
        self.sampling.check_can_train()
        if self.run.algorithm != "klpo":
            raise UsageError(f"algorithm cannot be {self.run.algorithm!r}: a store is for 'klpo'.")
