"""The algorithms, each with its settings and its builder. Importing this imports no torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from afterword._support.choices import DEFAULT_ALGORITHM, PRESET_NAMES
from afterword.errors import UsageError, suggestion
from afterword.methods.distillation.settings import DistillSettings
from afterword.methods.klpo.settings import KLPOSettings
from afterword.methods.memory.settings import MemorySettings
from afterword.methods.offline.settings import ILQLSettings, SupervisedSettings
from afterword.methods.policy_gradient.settings import PolicyGradientSettings
from afterword.methods.preferences.settings import DPOSettings, RewardModelSettings
from afterword.settings.training import TrainSettings


class Algorithm(NamedTuple):
    """A registry entry: an algorithm's settings class, and the function that builds it."""

    settings: type[TrainSettings]  # its `summary` is the algorithm's line in `afterword algorithms`
    builder: str  # MODULE:FUNCTION, from settings and a Context to a Method; imported on use


_POLICY_GRADIENT = Algorithm(
    PolicyGradientSettings, "afterword.methods.policy_gradient.method:build"
)
ALGORITHMS = {
    **dict.fromkeys(PRESET_NAMES, _POLICY_GRADIENT),
    "klpo": Algorithm(KLPOSettings, "afterword.methods.klpo.method:build"),
    "ilql": Algorithm(ILQLSettings, "afterword.methods.offline.ilql:build"),
    "sft": Algorithm(SupervisedSettings, "afterword.methods.offline.learners:build_supervised"),
    "dpo": Algorithm(DPOSettings, "afterword.methods.preferences.dpo:build"),
    "reward_model": Algorithm(
        RewardModelSettings, "afterword.methods.preferences.reward_model:build"
    ),
    "distill": Algorithm(DistillSettings, "afterword.methods.distillation.method:build"),
    "memory": Algorithm(MemorySettings, "afterword.methods.memory.method:build"),
}


def algorithm_name(values: Mapping[str, Any]) -> str:
    """Return the algorithm that these settings name or imply."""
    name = str(
        values.get("algorithm", "klpo" if "rollouts" in values else DEFAULT_ALGORITHM)
    ).lower()
    if values.get("memory"):
        if "algorithm" in values and name not in ("ppo", "memory"):
            raise UsageError(f"memory trains by PPO, not by {name}. Leave algorithm out.")
        return "memory"
    if name not in ALGORITHMS:
        raise UsageError(f"Unknown algorithm {name!r}. {suggestion(name, ALGORITHMS)}")
    return name


def train_settings(
    values: Mapping[str, Any], stored: Mapping[str, Any] | None = None
) -> TrainSettings:
    """Check the values against their algorithm's settings. `stored` are a run's own."""
    algorithm, values = algorithm_name(values), {k: x for k, x in values.items() if k != "memory"}
    for name in values.keys() - ALGORITHMS[algorithm].settings.fields().keys():
        if name in ("top_p", "top_k"):
            raise UsageError(
                f"{name} is for eval and generate only: training must sample from the "
                "distribution that it takes the gradient of. Lower temperature instead."
            )
        if name == "server" and algorithm == "memory":
            raise UsageError(
                "memory reads and writes inside the model's layers, which a server cannot do. "
                "Leave server out, and use more devices with torchrun."
            )
        if users := [key for key, x in ALGORITHMS.items() if name in x.settings.fields()]:
            raise UsageError(
                f"{name} would be ignored by the algorithm {algorithm}. "
                f"Leave it out, or use --algorithm {users[0]}."
            )
    return ALGORITHMS[algorithm].settings.parse({**values, "algorithm": algorithm}, stored)
