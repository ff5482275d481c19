"""The settings of rewards."""

from typing import Annotated

from pydantic import NonNegativeInt, PositiveFloat

from afterword.settings.base import Settings, needs
from afterword.settings.judge import JudgeSettings, rubric_file
from afterword.settings.types import FUNCTION, MAY_CHANGE, Column, NameOrObject, OneOrMore


class RewardSettings(Settings):
    """The rewards, and how they are called."""

    title = "Reward"

    reward: Annotated[list[NameOrObject], OneOrMore, FUNCTION] = []
    """FILE.py:FUNCTION, MODULE:FUNCTION, model:NAME[:LABEL], judge:RUBRIC_FILE, math, exact, code
    or regex:PATTERN. Repeat it for a weighted sum."""
    reward_weights: Annotated[list[float], OneOrMore] | None = None
    """One weight for each reward. By default all are 1."""
    eval_reward: Annotated[list[NameOrObject], OneOrMore, FUNCTION] = []
    """A check against gaming: another reward, which scores held-out rows and is never trained on.
    keep_best goes by it. Repeat it for a sum."""
    reward_timeout: Annotated[PositiveFloat, MAY_CHANGE] = 600.0
    """Seconds that one reward may take on one batch."""
    reward_workers: Annotated[NonNegativeInt, MAY_CHANGE] = 0
    """Score in this many processes, which are killed at reward_timeout. 0 scores in this one."""
    answer_column: Column | None = None
    """The column that `math` and `exact` compare with. By default `answer`."""
    code_timeout: PositiveFloat = 5.0
    """Seconds of processor time that the reward `code` gives each run of a program."""
    judge: JudgeSettings

    @property
    def sources(self) -> list[NameOrObject]:
        """Every reward that is called, whether to train on or as the check."""
        return [*self.reward, *self.eval_reward]

    def unused(self) -> dict[str, str]:
        has_judge = any(map(rubric_file, self.sources))
        compares = any(reward in ("math", "exact") for reward in self.sources)
        need = "the reward judge:RUBRIC_FILE, and that file"
        return (
            needs(has_judge, need, *JudgeSettings.fields())
            | needs(compares, "the reward 'math' or 'exact'", "answer_column")
            | needs("code" in self.sources, "the reward 'code'", "code_timeout")
        )
