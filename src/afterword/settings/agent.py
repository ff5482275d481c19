"""The settings of agents: users' programs that call the model through OpenAI's API."""

from pydantic import PositiveFloat, PositiveInt

from afterword.settings.base import NonEmpty, Settings, Source, needs


class AgentSettings(Settings):
    """Agent"""

    agent: Source = None
    """An agent, as FILE.py:FUNCTION, to run for each rollout. It gets `base_url`, `api_key`
    and the columns that it names, and returns its reward."""
    agent_command: NonEmpty | None = None
    """The same as a shell command, with OPENAI_BASE_URL and OPENAI_API_KEY set and the row as JSON
    on standard input. The last line that it prints is its reward."""
    agent_timeout: PositiveFloat = 300.0
    """Seconds that an agent may go without calling the model or ending."""
    max_agents: PositiveInt | None = None
    """The most agents that run at once. By default 256 functions, or 16 commands."""

    @property
    def has_agent(self) -> bool:
        return self.agent is not None or self.agent_command is not None

    def unused(self) -> dict[str, str]:
        own = needs(self.has_agent, "agent or agent_command", "agent_timeout", "max_agents")
        others = "env", "tools", "max_prompt_tokens", "long_prompts"
        return (
            super().unused()
            | own
            | needs(not self.has_agent, "a run without an agent", *others)
            | needs(self.agent is None, "a run without agent", "agent_command")
        )
