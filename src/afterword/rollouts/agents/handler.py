"""Turn an endpoint's call into a request for the sampler, and the sample into its reply."""

import inspect
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property

from afterword.chat.builder import TooLong, TurnBuilder
from afterword.chat.codec import Ids
from afterword.chat.context import TurnContext
from afterword.chat.messages import REASONING_KEYS, Chat
from afterword.chat.renderer import Renderer
from afterword.chat.sizes import MOST_TOKENS, exceeds
from afterword.chat.template import QUESTION
from afterword.endpoint.calls import Call, Choice, Refusal, Reply, too_long, with_instruction
from afterword.errors import UsageError
from afterword.sampling.interface import ConditionalStop, SamplingParams
from afterword.trajectory import Trajectory

_MOST_CHARACTERS_PER_TOKEN = 64  # on average; a longer text is refused before it is encoded


@dataclass
class OpenCall:
    """A call that is being sampled."""

    call: Call
    builder: TurnBuilder
    context: TurnContext
    future: Future[Trajectory]

    @cached_property
    def reply(self) -> Reply:
        """The finished sample as a reply. Its first use adds it to the builder."""
        choice = chosen(self.builder, self.context, self.future.result(), self.call.stop)
        return Reply([choice], len(self.context.ids))


def chosen(
    builder: TurnBuilder, context: TurnContext, sample: Trajectory, stop: tuple[str, ...]
) -> Choice:
    """Add a finished sample to a builder, and return it as a choice."""
    kept = builder.add(context, sample, stop)
    found = context.find_stop(sample.completion, stop)
    ending = sample.completion[slice(*found)] if found else None
    return Choice(kept.message, kept.sample.finish == "length", len(sample.response_ids), ending)


class RequestHandler:
    """What answers calls, in training and in serving."""

    def __init__(
        self, renderer: Renderer, max_tokens: int | None = None, system_prompt: str | None = None
    ) -> None:
        self.renderer, self.system_prompt = renderer, system_prompt
        self.max_tokens = min(renderer.codec.context_limit(max_tokens), MOST_TOKENS)
        # Refuses a model with no template now, and teaches the codec which token ends a turn.
        renderer.prompt(Chat([QUESTION], where="An agent's call"))
        # These would steer transformers and not the template: one replaces it with the caller's.
        own = inspect.signature(renderer.codec.tokenizer.apply_chat_template).parameters
        self._reserved = own.keys() - {"documents"}

    def context(self, call: Call, builder: TurnBuilder) -> TurnContext:
        """Render and encode a call. That can take a while, so it is not for an event loop."""
        reserved = sorted(call.template_arguments.keys() & self._reserved)
        if reserved:
            raise UsageError(f"chat_template_kwargs cannot set {reserved[0]}. Leave it out.")
        messages = call.messages
        if self.system_prompt and not call.has_system:
            messages = with_instruction(
                [{"role": "system", "content": self.system_prompt}, *messages]
            )
        arguments = call.template_arguments | ({"tools": call.tools} if call.tools else {})
        self._check_characters([messages, arguments])
        chat = Chat(messages, arguments, "The request")
        try:
            context = builder.context(chat, call.required_tool, self.max_tokens)
        except TooLong:
            raise self._too_long(f"over {self.max_tokens:,} tokens") from None
        self._check_room(context.ids)
        return context

    def prompt_ids(self, prompt: str | list[int]) -> Ids:
        """Encode a plain prompt, or check one that is ids already."""
        codec = self.renderer.codec
        if isinstance(prompt, str):
            self._check_characters(prompt)
            if exceeds(codec, prompt, int(1.1 * self.max_tokens)):
                raise self._too_long(f"over {self.max_tokens:,} tokens")
            (ids,) = self.renderer.encode([prompt])
        else:
            ids = tuple(prompt) or codec.opened(())
            if max(ids) >= codec.vocabulary:
                raise UsageError(f"prompt has the id {max(ids)}, which is not a token.")
        self._check_room(ids)
        return ids

    def sampling(
        self, call: Call, context: TurnContext, sampling: SamplingParams
    ) -> SamplingParams:
        """End a reply where its call asks, and within the room that the context leaves."""
        end_tags = self.renderer.parser.end_tags if call.is_single_call and call.tools else ()

        def has_ended(text: str) -> bool:
            if context.find_stop(text, call.stop):
                return True
            return bool(end_tags) and "tool_calls" in context.parse(text).message

        strings = call.stop + end_tags
        return replace(
            sampling,
            max_new_tokens=min(sampling.max_new_tokens, self.max_tokens - len(context.ids)),
            conditional_stop=ConditionalStop(strings, has_ended) if strings else None,
        )

    def _check_characters(self, value: object) -> None:
        characters = _characters(value)
        if characters > self.max_tokens * _MOST_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{characters:,} characters")

    def _check_room(self, ids: Ids) -> None:
        if len(ids) >= self.max_tokens:
            raise self._too_long(f"{len(ids):,} tokens")

    def _too_long(self, size: str) -> Refusal:
        limit = f"the maximum context length is {self.max_tokens:,} tokens, with the reply"
        return too_long(f"The prompt has {size}, and {limit}")


def _characters(value: object) -> int:
    """Count the characters of all the text in some JSON. A message holds its thinking thrice."""
    if isinstance(value, dict):
        return sum(_characters(x) for key, x in value.items() if key not in REASONING_KEYS[1:])
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0
