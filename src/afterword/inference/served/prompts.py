"""The two kinds of prompt, a chat and a plain text, and how each one's samples are read."""

from dataclasses import dataclass, replace

from afterword.chat.builder import TurnBuilder
from afterword.chat.codec import Ids
from afterword.chat.context import TurnContext
from afterword.chat.streaming import settled_reply, without_start_of
from afterword.endpoint.calls import Choice
from afterword.rollouts.agents.handler import chosen
from afterword.sampling.interface import ConditionalStop, SamplingParams
from afterword.trajectory import Trajectory


@dataclass(frozen=True)
class ChatPrompt:
    """A chat, whose reply is parsed into thinking, text and tool calls."""

    context: TurnContext
    stop: tuple[str, ...]

    @property
    def ids(self) -> Ids:
        return self.context.ids

    def settled(self, completion: str) -> tuple[str, str]:
        """Return as much of the reasoning and the content as no later token can change."""
        return settled_reply(self.context, completion, self.stop)

    def choice(self, sample: Trajectory) -> Choice:
        return chosen(TurnBuilder(self.context.renderer), self.context, sample, self.stop)


@dataclass(frozen=True)
class TextPrompt:
    """A text, whose continuation is returned as it was sampled, up to a stop string."""

    ids: Ids
    stop: tuple[str, ...]
    echo: str  # what is put before the continuation

    def sampling(self, sampling: SamplingParams, max_tokens: int) -> SamplingParams:
        """End a continuation at a stop string, and within a context of `max_tokens`."""
        stop = ConditionalStop(self.stop, lambda text: self._cut(text) != text)
        limit = min(sampling.max_new_tokens, max_tokens - len(self.ids))
        return replace(sampling, max_new_tokens=limit, conditional_stop=stop)

    def settled(self, completion: str) -> tuple[str, str]:
        return "", self.echo + without_start_of(self.stop, self._cut(completion))

    def choice(self, sample: Trajectory) -> Choice:
        message = {"role": "assistant", "content": self.echo + self._cut(sample.completion)}
        return Choice(message, sample.finish == "length", len(sample.response_ids))

    def _cut(self, text: str) -> str:
        return text[: min((text.find(x) for x in self.stop if x in text), default=None)]
