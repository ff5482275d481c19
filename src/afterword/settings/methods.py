"""Which settings each algorithm takes."""

from collections.abc import Mapping
from typing import Any

from afterword.choices import PRESET_NAMES
from afterword.errors import UsageError, suggestion
from afterword.settings.klpo import KLPOSettings
from afterword.settings.memory import MemorySettings
from afterword.settings.offline import ILQLSettings, SupervisedSettings
from afterword.settings.train import PolicyGradientSettings, TrainSettings

METHODS: dict[str, type[TrainSettings]] = {
    **dict.fromkeys(PRESET_NAMES, PolicyGradientSettings),
    "klpo": KLPOSettings,
    "ilql": ILQLSettings,
    "sft": SupervisedSettings,
    "memory": MemorySettings,
}


def train_settings(values: Mapping[str, Any]) -> TrainSettings:
    algorithm = str(values.get("algorithm", "klpo" if "rollouts" in values else "dapo")).lower()
    values = dict(values)
    if values.pop("memory", False):
        if "algorithm" in values and algorithm not in ("ppo", "memory"):
            raise UsageError(f"memory trains by PPO, not by {algorithm}. Leave algorithm out.")
        algorithm = "memory"
    if algorithm not in METHODS:
        raise UsageError(f"Unknown algorithm {algorithm!r}. {suggestion(algorithm, METHODS)}")
    for name in values.keys() - METHODS[algorithm].model_fields.keys():
        if name in ("top_p", "top_k"):
            raise UsageError(
                f"{name} is for eval and generate only: training must sample from the "
                "distribution that it takes the gradient of. Lower temperature instead."
            )
        if users := [key for key, other in METHODS.items() if name in other.model_fields]:
            raise UsageError(
                f"{name} would be ignored by the algorithm {algorithm}. "
                f"Leave it out, or use --algorithm {users[0]}."
            )
    return METHODS[algorithm].parse({**values, "algorithm": algorithm})
