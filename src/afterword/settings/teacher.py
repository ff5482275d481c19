"""The settings of learning from a teacher."""

from pydantic import PositiveFloat

from afterword.settings.base import Settings, Source, needs


class TeacherSettings(Settings):
    """Teacher"""

    teacher: Source = None
    """A model with the same tokenizer, which grades each token that the policy samples."""
    teacher_coef: PositiveFloat = 1.0
    """Beside a reward, the weight of the KL from the teacher."""

    def unused(self) -> dict[str, str]:
        return super().unused() | needs(self.teacher is not None, "a teacher", "teacher_coef")
