"""The settings of learning from a teacher."""

from typing import Annotated

from pydantic import PositiveFloat

from afterword.errors import UsageError
from afterword.settings.base import Settings, needs
from afterword.settings.types import PATH, NameOrObject


class TeacherSettings(Settings):
    """Another model, whose distribution the policy learns."""

    title = "Teacher"

    teacher: Annotated[NameOrObject, PATH] = None
    """A model with the same tokenizer, which grades each token that the policy samples."""
    teacher_coef: PositiveFloat = 1.0
    """Beside a reward, the weight of the KL from the teacher."""

    def check_has_reward(self, has_reward: bool) -> None:
        if self.teacher is not None and not has_reward:
            raise UsageError(
                "reward is missing. To learn from the teacher alone, give --algorithm distill."
            )

    def unused(self) -> dict[str, str]:
        return needs(self.teacher is not None, "a teacher", "teacher_coef")
