"""The settings of Memory RL, and of each stage of its curriculum."""

import json
from collections.abc import Hashable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from afterword.errors import UsageError
from afterword.methods.policy_gradient.settings import ObjectiveSettings, UpdateSettings
from afterword.settings.base import Settings, all_but, needs
from afterword.settings.data import DataSettings
from afterword.settings.model import ModelSettings
from afterword.settings.online import GroupSettings, KLSettings
from afterword.settings.reward import RewardSettings
from afterword.settings.sampling import SamplingSettings, ThinkingSettings
from afterword.settings.sources import DataSource, names_in
from afterword.settings.training import HeldOutScore, TrainSettings
from afterword.settings.types import OneOrMore

Part = Literal["reader", "writer", "critic", "model"]

_LR = 1e-3  # what trains is a new memory, whatever the model


class StageSettings(Settings):
    """One stage of the curriculum."""

    title = "A stage of Memory RL (keys of `[[stages]]`)"

    method: Literal["supervised", "rl"] = "rl"
    """Learn the data's answers, or learn from the reward by PPO."""
    data: DataSource = None
    """The stage's episodes. By default the run's."""
    eval_data: DataSource = None
    """The stage's held-out episodes. By default the run's."""
    epochs: PositiveInt | None = None
    """Passes over the data. With neither epochs nor steps, the stage runs to the run's end."""
    steps: PositiveInt | None = None
    """End the stage after this many steps."""
    turns: PositiveInt | None = None
    """The most scored turns of each episode. By default all."""
    strategy: Literal["single-step", "multi-step", "long-range"] = "multi-step"
    """Which mode of the `memory` reward each turn gets; `single-step` takes one turn."""
    lr: PositiveFloat | dict[Part, PositiveFloat] | None = None
    """One learning rate, or a table with one for each part that trains."""
    teacher_forcing: bool = False
    """Write the data's answer to memory in place of the model's."""
    reset_ratio: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The chance that an episode starts from an empty memory, and not from a used one."""
    stop_at: float | None = None
    """End the stage once an epoch's held-out reward reaches this."""
    patience: PositiveInt | None = None
    """End the stage after this many epochs without a better held-out reward."""

    def unused(self) -> dict[str, str]:
        return needs(self.method == "rl", "the method 'rl'", "teacher_forcing") | needs(
            self.strategy != "single-step", "a strategy of several steps", "turns"
        )


def source_key(source: object) -> Hashable:
    """Identify a table by its names, or else as the object that it is."""
    return tuple(names_in(source)) or id(source)


def _stages(values: list[Any]) -> list[StageSettings]:
    stages = []
    for number, value in enumerate(values, 1):
        try:
            table = json.loads(value) if isinstance(value, str) else value
            if not isinstance(table, dict):
                raise UsageError("it must be a table of settings")
            values_by_name = {k.lower().replace("-", "_"): x for k, x in table.items()}
            stages.append(StageSettings.parse(values_by_name))
        except (UsageError, json.JSONDecodeError) as error:
            raise UsageError(f"in stage {number}: {str(error).rstrip('.')}") from None
    return stages


class ShapeSettings(Settings):
    """The size and kind of a new memory."""

    title = "Memory RL"

    memory_banks: PositiveInt | None = None
    """Layers that have a memory. By default 4, or all of a smaller model's."""
    memory_slots: PositiveInt | None = None
    """Vectors in each bank. By default 16."""
    memory_width: Annotated[int, Field(gt=0, multiple_of=4)] | None = None
    """Numbers in each slot. By default 256, or the model's width if that is less."""
    memory_gate: Literal["sigmoid", "slot", "static", "none"] | None = None
    """How a write is mixed in: by default `sigmoid`, a gate for each number."""
    memory_reset: Literal["learned", "normal", "standard", "uniform", "ones", "zeros"] | None = None
    """What an empty memory holds. By default `learned`."""


class MemorySettings(TrainSettings):
    """The settings of Memory RL."""

    title = "Memory RL"
    summary = "Memory RL: PPO over turns, through a fixed-size memory (arXiv 2510.03561)"
    samples, required = True, ()
    defaults = {"eval_every": None, "group_size": 1, "update_epochs": 2}
    without = (
        *all_but(GroupSettings, "group_size", "eval_temperature"),
        *all_but(
            UpdateSettings, "minibatches", "update_epochs", "mask_truncated", "kl_target", "loss"
        ),
        *("prompt_column", "chat", "answer_column", "long_prompts", "top_k", "top_p"),
        "eval_reward",
    )

    sampling: SamplingSettings
    thinking: ThinkingSettings
    rewards: RewardSettings
    groups: GroupSettings
    kl: KLSettings
    objective: ObjectiveSettings
    updates: UpdateSettings
    shape: ShapeSettings

    memory: bool = True
    """Train on episodes that the model sees only through a fixed-size memory."""
    stages: Annotated[list[StageSettings], BeforeValidator(_stages), OneOrMore] = []
    """The curriculum: `[[stages]]` in a config, or each as JSON. By default half of the steps are
    supervised, and the rest RL at a tenth of the lr."""
    retain_coef: NonNegativeFloat | None = None
    """The weight of a KL term that keeps the model's replies to other queries as they are without
    a memory. By default 1 for a chat model that is frozen or under LoRA, and otherwise 0."""

    centres: ClassVar[bool] = False  # its samples are never stale

    @property
    def fixed_lr(self) -> float:
        """The learning rate of a stage that has none of its own."""
        return _LR if self.optimizer.lr == "auto" else self.optimizer.lr

    @property
    def most_new_tokens(self) -> int:
        return self.sampling.max_new_tokens

    @property
    def updates_per_step(self) -> int:
        return self.updates.minibatches * self.updates.update_epochs

    @property
    def tables(self) -> dict[str, Any]:
        sources = {
            f"stage {number}'s {role}": source
            for number, stage in enumerate(self.stages, 1)
            for role, source in self.sources_of(stage).items()
        }
        return super().tables | {name: x for name, x in sources.items() if x is not None}

    @property
    def held_out_score(self) -> HeldOutScore:
        tests = {
            (source_key(self.sources_of(x)["eval_data"]), x.turns, x.strategy) for x in self.stages
        }
        return HeldOutScore("reward/mean", higher_is_better=True, by_stage=len(tests) > 1)

    def sources_of(self, stage: StageSettings) -> dict[str, Any]:
        """Return a stage's own `data` and `eval_data`, or else the run's."""
        return {
            "data": self.inputs.data if stage.data is None else stage.data,
            "eval_data": self.run.eval_data if stage.eval_data is None else stage.eval_data,
        }

    def implied(self) -> dict[str, Any]:
        return {"lr": self.fixed_lr}

    def check(self) -> None:
        self.sampling.check_can_train()


class ChatSettings(Settings):
    """The settings of `chat`."""

    without = ("data", "header", "prompt_column", "chat", "max_prompt_tokens", "long_prompts")

    policy: ModelSettings
    inputs: DataSettings
    sampling: SamplingSettings
