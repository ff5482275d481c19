"""The settings of the policy-gradient family."""

from typing import Annotated, Literal, Protocol

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from afterword._support import choices
from afterword.settings.base import Settings
from afterword.settings.model import ModelSettings
from afterword.settings.online import KLSettings, OnlineSettings
from afterword.settings.optimizer import STEERED_SHARE
from afterword.settings.teacher import TeacherSettings
from afterword.settings.types import FUNCTION, NameOrObject

Bound = PositiveFloat | Literal["none"] | None  # "none" switches off what the preset has on


class ObjectiveSettings(Settings):
    """The user's changes to a preset's objective."""

    title = "Changes to the algorithm's objective (`afterword algorithms NAME` shows its values)"

    normalize_advantages: bool | None = None
    """Divide by the group's std (advantage `group`), or whiten over tokens (the others). KLPO
    divides by the batch's root mean square, by default with replay only."""
    gamma: float | None = None
    """The discount per token, in GAE and ILQL."""
    lam: float | None = None
    """GAE's lambda."""
    ratio: choices.Ratio | None = None
    """The ratio of current to old probability."""
    surrogate: choices.Surrogate | None = None
    """The per-token loss."""
    clip_low: Bound = None
    """The ratio's lower bound is 1 - this."""
    clip_high: Bound = None
    """The ratio's upper bound is 1 + this."""
    dual_clip: Bound = None
    """The ratio's upper bound where the advantage is negative."""
    importance_cap: Bound = None
    """Weight tokens by trainer over sampler probability, up to this."""
    importance_level: choices.Level | None = None
    """Whether that weight is per token or per completion."""
    aggregation: choices.Aggregation | None = None
    """How token losses become one number."""
    norm_len: PositiveInt | None = None
    """The divisor of `fixed_length`. By default max_new_tokens."""
    kl_estimator: choices.KLEstimator | None = None
    """The per-token estimate of the KL."""
    kl_placement: choices.KLPlacement | None = None
    """Where the KL term goes."""
    value_coef: float | None = None
    """The weight of the critic's loss."""
    value_clip: Bound = None
    """How far a value may move from its old one before its loss is clipped."""
    entropy_coef: float | None = None
    """The weight of the entropy bonus."""
    unlikelihood_coef: float | None = None
    """The weight of the term that moves probability away from the replies of a failed group or,
    with a critic, from each failed reply."""


class UpdateSettings(Settings):
    """How a batch is turned into updates."""

    title = "Policy gradient"

    minibatches: PositiveInt = 1
    """Optimiser updates that a batch is split into."""
    update_epochs: PositiveInt = 1
    """Passes over each batch."""
    mask_truncated: bool = False
    """Leave completions that hit the token limit out of the loss."""
    kl_target: PositiveFloat | None = None
    """Adapt kl_coef so that the KL per completion approaches this."""
    loss: Annotated[NameOrObject, FUNCTION] = None
    """Your own policy loss, as FILE.py:FUNCTION."""
    advantage: choices.Advantage | None = None
    """How rewards become advantages."""
    resample_tied: NonNegativeInt = 0
    """DAPO's dynamic sampling: up to this many more rounds replace groups whose rewards tie."""
    value_lr: NonNegativeFloat | None = None
    """The learning rate of value heads, by default 3e-4; in PPO, that times 768 / the width."""
    advantage_function: Annotated[NameOrObject, FUNCTION] = None
    """Your own advantages, as FILE.py:FUNCTION."""
    off_policy: choices.OffPolicy | None = None
    """The correction for stale samples. With max_lag it is by default score centring."""


class LearnerSettings(Protocol):
    """The sections that a policy-gradient learner reads, which Memory RL has too."""

    @property
    def policy(self) -> ModelSettings: ...
    @property
    def most_new_tokens(self) -> int: ...
    @property
    def kl(self) -> KLSettings: ...
    @property
    def objective(self) -> ObjectiveSettings: ...
    @property
    def updates(self) -> UpdateSettings: ...
    @property
    def centres(self) -> bool: ...


class PolicyGradientSettings(OnlineSettings):
    """The settings of the policy-gradient family."""

    steers_lr, lr_share = True, STEERED_SHARE

    objective: ObjectiveSettings
    updates: UpdateSettings
    teaching: TeacherSettings

    @property
    def updates_per_step(self) -> int:
        return self.updates.minibatches * self.updates.update_epochs

    @property
    def centres(self) -> bool:
        """Whether the centred score takes the place of the ratio, the clip and the surrogate."""
        updates = self.updates
        by_default = updates.off_policy is None and self.groups.max_lag > 0 and updates.loss is None
        return by_default or updates.off_policy == "centring"
