"""The policy-gradient family: from settings to an objective, a source and a learner."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from afterword.errors import UsageError
from afterword.methods.common.online import OnlineSource
from afterword.methods.common.reference_kl import check_thinking_has_kl
from afterword.methods.common.reward_scales import RewardScales
from afterword.methods.common.setup import RolloutSetup
from afterword.methods.common.teacher import Teacher
from afterword.methods.policy_gradient.advantages import ADVANTAGE_ARGUMENTS
from afterword.methods.policy_gradient.critic import Critic
from afterword.methods.policy_gradient.learner import LOSS_ARGUMENTS, PolicyGradient
from afterword.methods.policy_gradient.settings import LearnerSettings, PolicyGradientSettings
from afterword.objectives import Objective
from afterword.objectives.centring import HEAD_SIZE
from afterword.objectives.presets import preset
from afterword.sampling.top_tokens import TopTokens
from afterword.settings.types import NameOrObject
from afterword.training.method import Context, Method
from afterword.user_code.functions import Signature, load_function, name_of

_SURROGATE = "ratio surrogate clip_low clip_high dual_clip importance_cap importance_level"
_REPLACED_BY = {
    "loss": f"{_SURROGATE} kl_estimator",
    "advantage_function": "advantage normalize_advantages gamma lam value_coef value_clip "
    "unlikelihood_coef",
}


def build(settings: PolicyGradientSettings, context: Context) -> Method:
    objective, resolved = resolve_objective(settings, preset(settings.run.algorithm).objective)
    _check(settings, objective)
    settings.teaching.check_has_reward(settings.is_scored)
    loss = own_loss(settings, objective)
    advantages = _load_own(
        settings.updates.advantage_function, "advantage function", ADVANTAGE_ARGUMENTS
    )
    setup = RolloutSetup(settings, context)
    recorder = partial(TopTokens, HEAD_SIZE) if settings.centres else None
    source = OnlineSource(settings, setup, settings.updates.resample_tied, recorder)
    if settings.groups.max_lag:
        resolved["off_policy"] = "centring" if settings.centres else "none"
    learner = PolicyGradient(context.engine, objective, settings, setup.thinking, loss, advantages)
    learner.scales = RewardScales(setup.is_mixed)
    if settings.teaching.teacher is not None:
        teacher = Teacher(settings.teaching.teacher, settings, setup, context)
        learner.learn_from(teacher, settings.teaching.teacher_coef)
    if objective.advantage == "gae":
        width = setup.policy.width
        learner.heads = learner.critic = Critic(width)
        # Adam moves every weight by about lr, and so the value by about lr x width.
        lr = 3e-4 * 768 / width if settings.updates.value_lr is None else settings.updates.value_lr
        learner.head_lr = resolved["value_lr"] = lr
    return Method(setup.policy, source, learner, setup.evaluation(), resolved)


def resolve_objective(
    settings: LearnerSettings, start: Objective
) -> tuple[Objective, dict[str, Any]]:
    """Apply the user's changes to a preset and check them. Return it, and its choices in effect."""
    given = settings.objective.flat()
    given |= {"advantage": settings.updates.advantage, "kl_coef": settings.kl.kl_coef}
    changes = {name: None if x == "none" else x for name, x in given.items() if x is not None}
    replaced = {
        name: function
        for function, names in _REPLACED_BY.items()
        if settings.updates.flat().get(function) is not None
        for name in names.split()
    }
    for name in changes.keys() & replaced.keys():
        raise UsageError(f"{name} would be ignored: your own {replaced[name]} takes its place.")
    if settings.centres:
        replaced |= dict.fromkeys(_SURROGATE.split(), "off_policy")
        for name in sorted(changes.keys() & replaced.keys()):
            raise UsageError(
                f"{name} would be ignored: score centring takes the place of the ratio and its "
                "clip. Leave it out, or give --off-policy none."
            )
    if "advantage" in replaced:
        changes["advantage"] = "group"  # any that needs no critic
    if changes.get("advantage") == "gae" and start.advantage != "gae":
        changes.setdefault("unlikelihood_coef", 0.0)  # the preset's is for groups
    objective = start.override(**changes)
    if objective.aggregation == "fixed_length" and objective.norm_len is None:
        objective = objective.override(norm_len=settings.most_new_tokens)
    check_thinking_has_kl(settings.kl, objective.kl_coef)
    if settings.updates.kl_target and not objective.kl_coef:
        raise UsageError("kl_target would be ignored: it needs a kl_coef above 0 to start from.")
    choices = objective.choices().items()
    return objective, {k: "none" if x is None else x for k, x in choices if k not in replaced}


def own_loss(settings: LearnerSettings, objective: Objective) -> Callable[..., Tensor] | None:
    """Load the user's loss, if any, and refuse a kl_coef that it would ignore."""
    loss = _load_own(settings.updates.loss, "loss", LOSS_ARGUMENTS)
    in_loss = objective.kl_coef and objective.kl_placement == "loss"
    own = Signature(loss) if loss and in_loss else None
    if own and not (own.takes_any or "kl_coef" in own.names):
        raise UsageError(
            "kl_coef would be ignored: your own loss does not take it. Let it take kl_coef and "
            "ref_logprobs, or give --kl-coef 0 or --kl-placement reward."
        )
    return loss


def _check(settings: PolicyGradientSettings, objective: Objective) -> None:
    if settings.centres and settings.updates.loss is not None:
        raise UsageError("off_policy would be ignored: your own loss takes its place.")
    if settings.updates.value_lr is not None and objective.advantage != "gae":
        raise UsageError("value_lr would be ignored: it needs advantage 'gae'.")
    needs_group = objective.advantage not in ("gae", "reinforce_pp")
    compares = needs_group and not settings.updates.advantage_function
    if settings.groups.group_size == 1 and (compares or settings.updates.resample_tied):
        raise UsageError(
            "group_size 1 leaves a completion nothing to be compared with. Raise group_size, or "
            "use an algorithm that needs no group, such as ppo or reinforce_pp."
        )
    size = settings.run.prompts_per_step * settings.groups.group_size
    if settings.updates.minibatches > size:
        raise UsageError(f"minibatches cannot be more than a step's {size} completions.")


def _load_own(source: NameOrObject, role: str, offered: list[str]) -> Callable[..., Tensor] | None:
    if source is None:
        return None
    function = load_function(source, role)
    if missing := Signature(function).missing(offered):
        raise UsageError(
            f"The {role} {name_of(function)} needs the argument {missing[0]!r}. "
            f"It can take: {', '.join(offered)}."
        )
    return function
