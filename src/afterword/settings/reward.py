"""The settings of rewards and environments."""

from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt

from afterword.settings.agent import AgentSettings
from afterword.settings.base import Column, NonEmpty, OneOrMore, Source, needs
from afterword.settings.judge import JUDGE_SETTINGS, JudgeSettings, rubric_file

THINK_TAGS = (
    ("<think>", "</think>"),
    ("<redacted_thinking>", "</redacted_thinking>"),
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|channel|>analysis<|message|>", "<|end|>"),  # gpt-oss
    ("[THINK]", "[/THINK]"),  # Mistral
)


def _pairs(tags: Any) -> Any:
    if isinstance(tags, str):
        tags = [tags]
    if not all(isinstance(tag, str) for tag in tags):
        return tags
    flat = [part.strip() for tag in tags for part in tag.split(",")]
    if len(flat) % 2:
        raise ValueError("give an opening and a closing tag for each pair")
    return list(zip(flat[::2], flat[1::2], strict=True))


class RewardSettings(JudgeSettings):
    """Reward"""

    reward: Annotated[list[Source], OneOrMore] = []
    """FILE.py:FUNCTION, MODULE:FUNCTION, model:NAME[:LABEL], judge:RUBRIC_FILE, math, exact or
    regex:PATTERN. Repeat it for a weighted sum."""
    reward_weights: Annotated[list[float], OneOrMore] | None = None
    """One weight for each reward. By default all are 1."""
    reward_timeout: PositiveFloat = 600.0
    """Seconds that one reward may take on one batch."""
    reward_workers: NonNegativeInt = 0
    """Score in this many processes, which are killed at reward_timeout. 0 scores in this one."""
    think_tags: Annotated[list[tuple[NonEmpty, NonEmpty]], BeforeValidator(_pairs)] = list(
        THINK_TAGS
    )
    """The opening and closing tags of thinking spans, in pairs."""

    def unused(self) -> dict[str, str]:
        has_judge = any(map(rubric_file, self.reward))
        need = "the reward judge:RUBRIC_FILE, and that file"
        return super().unused() | needs(has_judge, need, *JUDGE_SETTINGS)


class TaskSettings(RewardSettings, AgentSettings):
    """Reward"""

    answer_column: Column | None = None
    """The column that `math` and `exact` compare with. By default `answer`."""
    env: Source = None
    """An environment, as FILE.py:CLASS, for episodes of many turns. It can replace a reward."""
    tools: Annotated[list[Source], OneOrMore] = []
    """Typed functions that the model may call, each as FILE.py:FUNCTION."""
    max_turns: PositiveInt = 8
    """The most actions in an episode, each of up to max_new_tokens."""
    max_episode_tokens: PositiveInt | None = None
    """End an episode before its context could pass this. By default, the model's context length."""
    env_timeout: PositiveFloat = 60.0
    """Seconds that one call of an environment or a tool may take."""
    lock_step: bool = True
    """Sample each turn of all episodes together. Without, each goes at its own pace, with its
    calls in a thread: faster with slow tools, but rounding then depends on timing."""

    def unused(self) -> dict[str, str]:
        compares = any(reward in ("math", "exact") for reward in self.reward)
        answers = needs(compares, "the reward 'math' or 'exact'", "answer_column")
        has_env, limits = self.env is not None, ("max_turns", "max_episode_tokens")
        return (
            super().unused()
            | needs(has_env or self.tools or self.has_agent, "env, tools or an agent", *limits)
            | needs(has_env or self.tools, "env or tools", "env_timeout")
            | needs(has_env, "env", "lock_step")
            | needs(self.reward or not (has_env or self.has_agent), "a reward", "reward_timeout")
            | needs(not has_env, "a run without env", "tools")
            | answers
        )
