"""The settings of KLPO, and of collecting rollouts for it."""

from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from afterword._support import choices
from afterword.errors import UsageError
from afterword.settings.base import Settings, Source, needs
from afterword.settings.model import ModelSettings
from afterword.settings.online import OnlineSettings, PromptSettings
from afterword.settings.teacher import TeacherSettings

# The defaults where `updates_per_batch` is above 1.
_REPLAY_DEFAULTS = {
    "klpo_route": "sequence",
    "baseline": "leave_one_out",
    "normalize_advantages": True,
    "klpo_beta": "auto",
    "klpo_beta_decay": True,
}


class RecordSettings(Settings):
    """KLPO"""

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


class KLPOSettings(TeacherSettings, RecordSettings, OnlineSettings):
    """KLPO"""

    title = "KL-Regularized Policy Optimization: one rollout a prompt, fresh or stored"
    steers_lr, lr_share = True, 0.1
    former: ClassVar[dict[str, Any]] = {"normalize_advantages": False, "klpo_beta_decay": False}

    data: Source = None

    rollouts: Source = None
    """Train from this store, made by `afterword collect`, and sample nothing."""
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

    @model_validator(mode="after")
    def _fill_in_for_replay(self) -> Self:
        if self.updates_per_batch > 1:
            left_open = _REPLAY_DEFAULTS.keys() - self.model_fields_set
            if (self.correction, self.budget) == ("mc", 1):  # too few draws for the sequence route
                left_open.discard("klpo_route")
            for name in left_open:
                setattr(self, name, _REPLAY_DEFAULTS[name])
        return self

    @property
    def updates_per_step(self) -> int:
        return self.updates_per_batch

    def check_together(self) -> None:
        super().check_together()
        is_servable = self.correction in ("topk", "binary") and self.record in (None, "sparse")
        if self.server and self.rollouts is None and not is_servable:
            raise UsageError(
                "KLPO's unbiased corrections need the sampler's whole distribution, and a server "
                "gives only its likeliest tokens. Give --correction topk, with no other record, or "
                "leave server out."
            )

    def unused(self) -> dict[str, str]:
        online, evaluates = self.rollouts is None, self.eval_data is not None
        replays = self.updates_per_batch > 1
        return (
            super().unused()
            | needs(online and replays, "updates_per_batch above 1", "buffer_size", "max_age")
            | needs(not online or replays, "replay or a store", "max_reuse", "max_sampler_kl")
            | needs(online, "sampling, not a store", *_SAMPLING_ONLY.split())
            | needs(online or evaluates, "data or eval_data", *_PROMPTING.split())
        )


_SAMPLING_ONLY = "data record updates_per_batch overlong_buffer temperature max_lag"
_PROMPTING = """env reward reward_weights reward_timeout reward_workers header prompt_column chat
system_prompt stop chat_template_kwargs max_new_tokens max_prompt_tokens long_prompts tools
agent agent_command server kv_cache_gb gather_for_sampling"""


class CollectSettings(RecordSettings, PromptSettings, ModelSettings):
    """Run"""

    out: Source
    """The store. One that exists is added to."""
    steps: PositiveInt = 100
    """Batches to collect."""
    algorithm: Literal["klpo"] = "klpo"
    """The algorithm that will train on the store."""
    lora_rank: NonNegativeInt = 0
    """The later training's LoRA rank. Above 0 the head stays frozen, so the record is `moment`."""
    shuffle: bool = True
    """Go through the data in a new order each time."""
    quiet: bool = False
    """Print warnings only."""
