"""How settings are declared and checked."""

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
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "learning_rate": "lr",
    "loss_type": "algorithm",
    "max_completion_length": "max_new_tokens",
    "max_steps": "steps",
    "num_generations": "group_size",
    "num_iterations": "update_epochs",
    "output_dir": "out",
    "reward_funcs": "reward",
    "save_steps": "checkpoint_every",
    "train_dataset": "data",
}


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _named(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


OneOrMore = BeforeValidator(_listed)
Source = Annotated[Any, BeforeValidator(_named)]  # a name or path, or in Python a live object
Column = int | str


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """None means "not given"."""
        for name in values:
            if name not in cls.model_fields:
                hint = suggestion(OTHER_NAMES.get(name, name), cls.model_fields)
                raise UsageError(f"Unknown setting {name!r}. {hint}")
        given = {name: value for name, value in values.items() if value is not None}
        try:
            settings = cls(**given)
        except pydantic.ValidationError as error:
            raise UsageError(cls._explain(error.errors()[0])) from None
        for name, need in settings.unused().items():
            if name in given:
                raise UsageError(f"{name} would be ignored: it needs {need}.")
        return settings

    def unused(self) -> dict[str, str]:
        """The settings that the others leave without effect, each with what it needs."""
        return {}

    def in_effect(self) -> dict[str, Any]:
        unused = self.unused()
        return {name: value for name, value in self if name not in unused and value is not None}

    @classmethod
    def _explain(cls, error: Any) -> str:
        name = str(error["loc"][0])
        if error["type"] == "missing":
            flag = "--" + name.replace("_", "-")
            return f"{name} is missing: give {flag}. {cls.model_fields[name].description}"
        if name == "stages":  # its value may hold whole data sets
            return f"stages is wrong {error['msg'].removeprefix('Value error, ')}."
        problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        return f"{name} cannot be {error['input']!r}: {problem}."


def needs(condition: object, need: str, *names: str) -> dict[str, str]:
    return {} if condition else dict.fromkeys(names, need)
