"""The base class of all settings, and the types that their fields share."""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator

from afterword.errors import UsageError, suggestion

# What TRL and trlX call our settings. Spelling alone would suggest the wrong one.
OTHER_NAMES = {
    "batch_size": "prompts_per_step",
    "beta": "kl_coef",
    "center_rewards_coefficient": "center_coef",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "eval_dataset": "eval_data",
    "eval_steps": "eval_every",
    "gradient_checkpointing": "activation_checkpointing",
    "learning_rate": "lr",
    "load_best_model_at_end": "keep_best",
    "lora_r": "lora_rank",
    "loss_type": "algorithm",
    "loss_weights": "dpo_loss_weights",
    "max_completion_length": "max_new_tokens",
    "max_steps": "steps",
    "num_epochs": "epochs",
    "num_generations": "group_size",
    "num_iterations": "update_epochs",
    "num_train_epochs": "epochs",
    "output_dir": "out",
    "report_to": "trackers",
    "reward_funcs": "reward",
    "save_steps": "checkpoint_every",
    "save_total_limit": "keep_checkpoints",
    "teacher_model": "teacher",
    "teacher_model_name_or_path": "teacher",
    "train_dataset": "data",
    "truncation_mode": "truncate",
}
# Their settings that have no counterpart here, though one of ours is spelled much like them.
ADVICE = {
    **dict.fromkeys(
        ["gradient_accumulation_steps", "per_device_train_batch_size"],
        "A batch is prompts_per_step x group_size, and max_batch_tokens limits memory.",
    ),
    "logging_steps": "Every step is logged.",
    "warmup_ratio": "Give warmup_steps, as a number of steps.",
}


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _named(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


OneOrMore = BeforeValidator(_listed)
Source = Annotated[Any, BeforeValidator(_named)]  # a name or path, or in Python a live object
Column = int | str
NonEmpty = Annotated[str, pydantic.Field(min_length=1)]


class Settings(pydantic.BaseModel):
    """A validated set of settings. Each field's docstring is its flag's help."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    _stored: Mapping[str, Any] = pydantic.PrivateAttr(default_factory=dict)

    @classmethod
    def parse(cls, values: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> Self:
        """Validate values, and refuse unknown or ignored ones. None means "not given".

        `stored` has the settings of a run that is resumed or used. Those may be without effect.
        """
        for name in values:
            if name not in cls.model_fields:
                hint = suggestion(OTHER_NAMES.get(name, name), cls.model_fields)
                raise UsageError(f"Unknown setting {name!r}. {ADVICE.get(name, hint)}")
        given = {name: value for name, value in values.items() if value is not None}
        try:
            settings = cls(**given)
        except pydantic.ValidationError as error:
            raise UsageError(cls._explain(error.errors()[0])) from None
        settings._stored = stored or {}
        for name, need in settings.unused().items():
            if name in given and not settings.is_stored(name):
                raise _ignored(name, need)
        settings.check_together()
        return settings

    @property
    def is_resumed(self) -> bool:
        """Whether these continue a stored run, whose data was accepted when it began."""
        return "out" in self._stored and bool(dict(self).get("resume"))

    def is_stored(self, name: str) -> bool:
        """Check whether a setting has the value that it was stored with in a run."""
        if name not in self._stored:
            return False
        now, stored = (json.dumps(x, default=str) for x in (dict(self)[name], self._stored[name]))
        return now == stored

    def refuse_if_set(self, name: str, need: str) -> None:
        """Refuse a setting that the user gave, and that the data or the model leaves unused."""
        is_set = dict(self)[name] != type(self).model_fields[name].default
        if is_set and not self.is_stored(name):
            raise _ignored(name, need)

    def check_together(self) -> None:
        """Refuse values that are each valid, but do not go together."""

    def unused(self) -> dict[str, str]:
        """Return the settings that the others leave without effect, each with what it needs."""
        return {}

    def in_effect(self) -> dict[str, Any]:
        """Return the settings that have a value and an effect."""
        unused = self.unused()
        return {name: value for name, value in self if name not in unused and value is not None}

    @classmethod
    def _explain(cls, error: Any) -> str:
        name = str(error["loc"][0])
        if error["type"] == "missing":
            flag = "--" + name.replace("_", "-")
            return f"{name} is missing: give {flag}. {cls.model_fields[name].description}"
        problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if isinstance(error.get("ctx", {}).get("error"), UsageError):  # from nested settings
            return f"{name} is wrong {problem}."
        return f"{name} cannot be {error['input']!r}: {problem}."


def _ignored(name: str, need: str) -> UsageError:
    return UsageError(f"{name} would be ignored: it needs {need}.")


def needs(condition: object, need: str, *names: str) -> dict[str, str]:
    """Mark `names` as unused for want of `need`, unless `condition` holds."""
    return {} if condition else dict.fromkeys(names, need)
