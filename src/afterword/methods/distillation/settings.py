"""The settings of on-policy distillation."""

from afterword.settings.base import needs
from afterword.settings.online import OnlineSettings
from afterword.settings.teacher import TeacherSettings
from afterword.settings.training import HeldOutScore


class DistillSettings(OnlineSettings):
    """The settings of on-policy distillation. A reward is only measured."""

    summary = "On-policy distillation: learn a --teacher's distribution, on the model's own samples"
    required, without = ("data", "teacher"), (*OnlineSettings.without, "teacher_coef")
    defaults = {"prompts_per_step": 32, "group_size": 1}

    teaching: TeacherSettings

    @property
    def held_out_score(self) -> HeldOutScore:
        counted = [task.settings for task in self.by_task() if task.weight]
        if all(x.is_scored or x.rewards.eval_reward for x in counted):
            return super().held_out_score
        return HeldOutScore("teacher/kl", higher_is_better=False)

    def unused(self) -> dict[str, str]:
        learns_reward = "an algorithm that learns from a reward, such as dapo with --teacher"
        return (
            super().unused()
            | needs(self.rewards.reward, "a reward", "reward_weights", "reward_workers")
            | needs(self.rewards.sources, "a reward", "reward_timeout")
            | needs(False, learns_reward, "kl_coef", "think_kl_weight", "overlong_buffer")
        )
