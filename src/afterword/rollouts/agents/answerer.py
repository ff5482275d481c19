"""Turn an endpoint's call into a request for the sampler, and the sample into its reply."""

from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property

from afterword.data.chats import Chat
from afterword.data.template import QUESTION
from afterword.endpoint.calls import Call, Refusal, Reply
from afterword.rollouts.builder import Builder, Context
from afterword.rollouts.renderer import Renderer
from afterword.sampling.interface import Request, Sampler, Sampling
from afterword.trajectory import Trajectory

_MOST_TOKENS = 2**20  # in one context, also where the model states no limit
_MOST_CHARACTERS_PER_TOKEN = 64  # on average; a longer text is refused before it is encoded


@dataclass
class Exchange:
    """A call that is being sampled."""

    call: Call
    builder: Builder
    context: Context
    future: Future[Trajectory]

    @cached_property
    def reply(self) -> Reply:
        """The finished sample as a reply. Its first use adds it to the builder."""
        sample = self.future.result()
        message = self.builder.add(self.context, sample, self.call.stop).message
        is_cut_off = sample.finish == "length"
        return Reply(message, is_cut_off, len(sample.prompt_ids), len(sample.response_ids))


class Answerer:
    """What answers calls, in training and in serving."""

    def __init__(self, renderer: Renderer, max_tokens: int | None = None) -> None:
        self.renderer = renderer
        self.max_tokens = min(renderer.codec.context_limit(max_tokens), _MOST_TOKENS)
        # Refuses a model with no template now, and teaches the codec which token ends a turn.
        renderer.prompt(Chat([QUESTION], where="An agent's call"))

    def submit(
        self,
        call: Call,
        builder: Builder,
        sampler: Sampler,
        sampling: Sampling,
        seed: tuple[int, ...],
        group: int = 0,
    ) -> Exchange:
        """Begin to sample a call's reply, of at most the tokens that the context has room for."""
        characters = sum(len(message.get("content", "")) for message in call.messages)
        if characters > self.max_tokens * _MOST_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{characters:,} characters")
        chat = Chat(call.messages, {"tools": call.tools} if call.tools else {}, "The request")
        context = builder.context(chat, call.required_tool)
        if (room := self.max_tokens - len(context.ids)) < 1:
            raise self._too_long(f"{len(context.ids):,} tokens")
        limit, stop = min(sampling.max_new_tokens, room), sampling.stop + call.stop
        own = replace(sampling, max_new_tokens=limit, stop=stop)
        request = Request(context.ids, seed, group=group)
        return Exchange(call, builder, context, sampler.submit(request, own))

    def _too_long(self, size: str) -> Refusal:
        limit = f"the maximum context length is {self.max_tokens:,} tokens, with the reply"
        code = "context_length_exceeded"  # which frameworks look for in the message too
        return Refusal(f"The messages have {size}, and {limit} ({code}).", code)
