"""The settings of Memory RL, and of each stage of its curriculum."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from afterword.errors import UsageError
from afterword.methods.policy_gradient.settings import UpdateSettings
from afterword.settings.base import OneOrMore, Settings, Source, needs
from afterword.settings.model import ModelSettings
from afterword.settings.run import HeldOutScore
from afterword.settings.sampling import DrawSettings, LengthSettings
from afterword.settings.sources import DataSource, names_in

Part = Literal["reader", "writer", "critic", "model"]


class StageSettings(Settings):
    """A stage of Memory RL (keys of `[[stages]]`)"""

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


def source_key(source: Any) -> Any:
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


class MemorySettings(UpdateSettings):
    """Memory RL"""

    title = "Memory RL: PPO over turns, through a fixed-size memory (arXiv 2510.03561)"
    former: ClassVar[dict[str, Any]] = {"retain_coef": 0.0}

    data: Source = None
    steps: PositiveInt | None = None  # type: ignore[assignment]
    eval_every: PositiveInt | None = None  # type: ignore[assignment]
    group_size: PositiveInt = 1
    update_epochs: PositiveInt = 2
    lr: NonNegativeFloat = 1e-3

    memory: bool = True
    """Train on episodes that the model sees only through a fixed-size memory."""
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
    stages: Annotated[list[StageSettings], BeforeValidator(_stages), OneOrMore] = []
    """The curriculum: `[[stages]]` in a config, or each as JSON. By default half of the steps are
    supervised, and the rest RL at a tenth of the lr."""
    retain_coef: NonNegativeFloat | None = None
    """The weight of a KL term that keeps the model's replies to other queries as they are without
    a memory. By default 1 for a chat model that is frozen or under LoRA, and otherwise 0."""

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if any(stage.eval_data is not None for stage in self.stages):
            unused = {name: need for name, need in unused.items() if need != "eval_data"}
        return unused

    @property
    def sources(self) -> list[Any]:
        own = (source for stage in self.stages for source in (stage.data, stage.eval_data))
        return [*super().sources, *own]

    @property
    def held_out_score(self) -> HeldOutScore:
        tests = {
            (source_key(self.source_of(x, "eval_data")), x.turns, x.strategy) for x in self.stages
        }
        return HeldOutScore("reward/mean", higher_is_better=True, by_stage=len(tests) > 1)

    def source_of(self, stage: StageSettings, role: str) -> Any:
        """Return a stage's own `data` or `eval_data`, or else the run's."""
        return getattr(self if getattr(stage, role) is None else stage, role)

    def table_source(self, name: str) -> Any:
        _, number, role = name.replace("'s", "").split()  # as in "stage 2's data"
        return self.source_of(self.stages[int(number) - 1], role)


class ChatSettings(DrawSettings, LengthSettings, ModelSettings):
    """Prompts"""

    system_prompt: str | None = None
    """A system message for every turn."""
