"""The settings of episodes: environments, tools and agents."""

from typing import Annotated

from pydantic import PositiveFloat, PositiveInt

from afterword.settings.base import Settings, needs
from afterword.settings.reward import RewardSettings
from afterword.settings.types import (
    FUNCTION,
    MAY_CHANGE,
    PRIVATE,
    NameOrObject,
    NonEmpty,
    OneOrMore,
)


class EpisodeSettings(Settings):
    """What makes a sample an episode of several turns, if anything does."""

    title = "Episodes"

    env: Annotated[NameOrObject, FUNCTION] = None
    """An environment, as FILE.py:CLASS or openenv:URL, for episodes of many turns. It can replace
    a reward."""
    environment_factory: Annotated[NameOrObject, FUNCTION] = None
    """An environment as TRL takes it, whose methods are tools: FILE.py:CLASS, or a table of them
    from which each row's `environment` column chooses."""
    tools: Annotated[list[NameOrObject], OneOrMore, FUNCTION] = []
    """Typed functions that the model may call, each as FILE.py:FUNCTION."""
    agent: Annotated[NameOrObject, FUNCTION] = None
    """An agent, as FILE.py:FUNCTION, to run for each rollout. It gets `base_url`, `api_key`
    and the columns that it names, and returns its reward."""
    agent_command: Annotated[NonEmpty | None, PRIVATE] = None
    """The same as a shell command, with OPENAI_BASE_URL and OPENAI_API_KEY set and the row as JSON
    on standard input. The last line that it prints is its reward."""
    max_turns: PositiveInt = 8
    """The most actions in an episode, each of up to max_new_tokens."""
    max_episode_tokens: PositiveInt | None = None
    """End an episode before its context could pass this. By default, the model's context length."""
    env_timeout: Annotated[PositiveFloat, MAY_CHANGE] = 60.0
    """Seconds that one call of an environment or a tool may take."""
    lock_step: Annotated[bool, MAY_CHANGE] = True
    """Sample each turn of all episodes together. Without, each goes at its own pace, with its
    calls in a thread: faster with slow tools, but rounding then depends on timing."""
    agent_timeout: Annotated[PositiveFloat, MAY_CHANGE] = 300.0
    """Seconds that an agent may go without calling the model or ending."""
    max_agents: Annotated[PositiveInt | None, MAY_CHANGE] = None
    """The most agents that run at once. By default 256 functions, or 16 commands."""

    @property
    def has_agent(self) -> bool:
        return self.agent is not None or self.agent_command is not None

    @property
    def has_factory(self) -> bool:
        return self.environment_factory is not None

    @property
    def openenv_url(self) -> str | None:
        is_server = isinstance(self.env, str) and self.env.startswith("openenv:")
        return self.env.removeprefix("openenv:") if is_server else None

    @property
    def writes_prompts(self) -> bool:
        """Whether a prompt is known only once its episode has begun. Rows then need none."""
        return self.has_agent or self.has_factory

    @property
    def pays(self) -> bool:
        """Whether an episode can give its own reward."""
        return self.env is not None or self.writes_prompts

    @property
    def has_turns(self) -> bool:
        """Whether users' code runs between an episode's turns."""
        return self.pays or bool(self.tools)

    def unused(self) -> dict[str, str]:
        has_env, limits = self.env is not None, ("max_turns", "max_episode_tokens")
        cuts = "max_prompt_tokens", "long_prompts"
        not_for_agents = "env", "environment_factory", "tools", *cuts
        has_instances = has_env or self.has_factory
        return (
            needs(self.has_agent, "agent or agent_command", "agent_timeout", "max_agents")
            | needs(not self.has_agent, "a run without an agent", *not_for_agents)
            | needs(not self.has_factory, "a run without environment_factory", "env", *cuts)
            | needs(self.agent is None, "a run without agent", "agent_command")
            | needs(self.has_turns, "env, tools or an agent", *limits)
            | needs(has_instances or self.tools, "env or tools", "env_timeout")
            | needs(has_instances, "env", "lock_step")
            | needs(not self.openenv_url, "an env that is not a server", "lock_step")
            | needs(not has_env, "a run without env", "tools")
        )

    def unused_beside(self, rewards: RewardSettings) -> dict[str, str]:
        unused = needs(rewards.sources or not self.pays, "a reward", "reward_timeout")
        need = "a run without environment_factory, whose instances stay in this process"
        return unused | needs(not self.has_factory, need, "reward_workers")
