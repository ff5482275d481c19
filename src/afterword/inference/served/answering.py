"""Answer served calls: encode each, and put what it asks of sampling in place of the defaults."""

import asyncio
import itertools
from dataclasses import replace

from afterword.chat.builder import TurnBuilder
from afterword.chat.call_grammar import parameters_of
from afterword.chat.grammar import reply_grammar
from afterword.chat.messages import tool_name
from afterword.chat.schemas import check_schema
from afterword.endpoint.calls import Call, Deliver, Penalties, Stream
from afterword.errors import UsageError
from afterword.inference.served.adjustments import Adjustment, ThinkingBudget
from afterword.inference.served.constraints import Constraint, Vocabulary
from afterword.inference.served.drawing import Answer, Drawing, Logprobs
from afterword.inference.served.prompts import ChatPrompt, TextPrompt
from afterword.rollouts.agents.handler import RequestHandler
from afterword.sampling.interface import Sampler, SamplingParams


class ServedModel:
    """A sampler, with the sampling and the seed that hold where a call gives none."""

    def __init__(
        self, sampler: Sampler, handler: RequestHandler, sampling: SamplingParams, seed: int
    ) -> None:
        self._sampler, self._handler, self._sampling = sampler, handler, sampling
        self._seeds = ((seed, number) for number in itertools.count(1))
        self._codec = handler.renderer.codec
        self._vocabulary = Vocabulary(self._codec)

    async def answer(self, call: Call) -> Deliver | Stream:
        seed = next(self._seeds) if call.seed is None else (call.seed,)
        prepare = self._continuations if call.prompts else self._replies
        drawings, prompt_tokens = await asyncio.to_thread(prepare, call)
        answer = Answer(self._sampler, drawings, seed, prompt_tokens)
        if call.is_streamed:
            return Stream(prompt_tokens, answer.events())
        reply = await answer.reply()
        return lambda: reply

    def _replies(self, call: Call) -> tuple[list[Drawing], int]:
        """Prepare a chat's choices, and count its tokens."""
        sampling = self._asked_sampling(call)
        _check_schemas(call)
        context = self._handler.context(call, TurnBuilder(self._handler.renderer))
        sampling = self._handler.sampling(call, context, sampling)
        grammar = reply_grammar(context, call.schema, call.strict_tools)
        constraint = self._vocabulary.constraint(grammar) if grammar else None
        prompt, most = ChatPrompt(context, call.stop), call.max_thinking_tokens
        drawings = []
        for _ in range(call.samples):
            own = constraint.copy() if constraint else None
            budget = ThinkingBudget(context, most) if most else None
            drawings.append(self._drawing(call, prompt, sampling, own, budget))
        return drawings, len(context.ids)

    def _continuations(self, call: Call) -> tuple[list[Drawing], int]:
        """Prepare the choices of plain prompts, and count their tokens."""
        asked = self._asked_sampling(call)
        drawings, prompt_tokens = [], 0
        for given in call.prompts:
            ids = self._handler.prompt_ids(given)
            text = given if isinstance(given, str) else self._codec.decode(given)
            prompt = TextPrompt(ids, call.stop, text if call.echoes else "")
            sampling = prompt.sampling(asked, self._handler.max_tokens)
            drawings += [self._drawing(call, prompt, sampling) for _ in range(call.samples)]
            prompt_tokens += len(ids)
        return drawings, prompt_tokens

    def _drawing(
        self,
        call: Call,
        prompt: ChatPrompt | TextPrompt,
        sampling: SamplingParams,
        constraint: Constraint | None = None,
        budget: ThinkingBudget | None = None,
    ) -> Drawing:
        adjustment = logprobs = None
        if constraint or budget or call.penalties != Penalties():
            temperature = sampling.temperature
            adjustment = Adjustment(call.penalties, prompt.ids, temperature, constraint, budget)
        if call.top_logprobs is not None:
            logprobs = Logprobs(self._vocabulary, call.top_logprobs)
        return Drawing(self._codec, prompt, sampling, adjustment, logprobs)

    def _asked_sampling(self, call: Call) -> SamplingParams:
        largest = max(call.penalties.logit_bias, default=0)
        if largest >= self._codec.vocabulary:
            raise UsageError(f"logit_bias has the id {largest}, which is not a token.")
        own = self._sampling
        sampling = replace(
            own,
            max_new_tokens=call.max_tokens or own.max_new_tokens,
            temperature=own.temperature if call.temperature is None else call.temperature,
            top_p=call.top_p or own.top_p,
        )
        if call.top_k is None:
            return sampling
        return replace(sampling, top_k=call.top_k if call.top_k > 0 else None)


def _check_schemas(call: Call) -> None:
    if call.schema is not None:
        check_schema(call.schema, "The answer's schema")
    for tool in call.tools:
        if tool_name(tool) in call.strict_tools:
            check_schema(parameters_of(tool), f"The schema of the tool {tool_name(tool)!r:.60}")
