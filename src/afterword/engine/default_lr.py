"""The learning rate that suits a model's size, from which every default rate is made."""

import math

from afterword.errors import UsageError
from afterword.model.policy import Policy
from afterword.settings.optimizer import OptimizerSettings

# Adam moves each weight by about the rate, and so a layer's output by the rate times its width.
_FULL = 0.06
# An adapter's output grows only with the square root of the width, and of its alpha.
_LORA = 0.08


def first_lr(settings: OptimizerSettings, policy: Policy, share: float) -> float:
    """Return the rate that was given, or else a share of supervised training's, to two digits."""
    if settings.lr != "auto":
        return settings.lr
    return float(f"{share * supervised_lr(policy):.2g}")


def supervised_lr(policy: Policy) -> float:
    """Return the rate at which supervised training of this model learns in a hundred steps."""
    try:
        width = policy.width
    except UsageError:  # a model of the user's own, whose first weight is usually its embedding
        width = next(policy.parameters()).shape[-1]
    adapter = getattr(policy.model, "active_peft_config", None)
    alpha = getattr(adapter, "lora_alpha", None)
    return _FULL / width if alpha is None else _LORA / math.sqrt(width * alpha)
