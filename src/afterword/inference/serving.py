"""Serve a model through OpenAI's API, without training it."""

import asyncio
import itertools
import logging
import os
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from afterword.chat.builder import TurnBuilder
from afterword.chat.context import TurnContext
from afterword.chat.renderer import Renderer
from afterword.endpoint import check_installed
from afterword.endpoint.calls import Call, Deliver, Penalties
from afterword.errors import UsageError
from afterword.inference.adjustments import Adjustment
from afterword.inference.decoding import OpenedModel, check_one_guidance
from afterword.inference.settings import ServeSettings
from afterword.rollouts.agents.handler import OpenCall, RequestHandler
from afterword.sampling.fairness import FairRunner
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler

log = logging.getLogger(__name__)

_PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


class Server:
    """An endpoint for a model. It listens at once, and answers while a thread is in `run`."""

    def __init__(self, given: ServeSettings, opened: OpenedModel) -> None:
        check_installed()
        from afterword.endpoint.server import Endpoint, is_loopback

        given = opened.with_prompting(given)
        key = given.api_key or os.environ.get("AFTERWORD_API_KEY") or None
        if key is None and not is_loopback(given.host):
            raise UsageError(
                f"Other machines can reach the host {given.host!r}, so it needs a key: give "
                "--api-key, or set AFTERWORD_API_KEY."
            )
        check_one_guidance(given.guided)
        ((_, self._sampling),) = opened.samplings(given.sampling, given.guided)
        self._sampler, codec = PolicySampler(opened.policy, FairRunner), opened.policy.codec
        self._seeds = ((given.policy.seed, number) for number in itertools.count(1))
        with ExitStack() as stack:
            if not (template := codec.tokenizer.chat_template):
                log.warning("The model has no chat template, so it continues the messages' text.")
                stack.callback(setattr, codec.tokenizer, "chat_template", template)
                codec.tokenizer.chat_template = _PLAIN_TEMPLATE
            renderer = Renderer(codec, given.inputs.chat_template_kwargs)
            self._handler = RequestHandler(renderer, system_prompt=given.inputs.system_prompt)
            name = given.policy.model if isinstance(given.policy.model, str) else "model"
            endpoint = Endpoint(name, given.host, given.port)
            stack.callback(endpoint.close)
            endpoint.admit(key, self._answer)
            self.url, self.close = endpoint.url, stack.pop_all().close

    def run(self, until: Future[Any]) -> None:
        """Sample on this thread until a future is done."""
        with self._sampler.serving():
            while not until.done():
                try:
                    self._sampler.wait([until])
                except Exception as error:  # the sampler has let its callers go, and starts afresh
                    log.warning("Gave up the calls that were being answered: %r", error)

    async def _answer(self, call: Call) -> Deliver:
        seed = next(self._seeds) if call.seed is None else (call.seed,)
        builder = TurnBuilder(self._handler.renderer)
        context, sampling = await asyncio.to_thread(self._prepared, call, builder)
        future = self._sampler.submit(SampleRequest(context.ids, seed), sampling)
        await asyncio.wrap_future(future)
        return lambda: OpenCall(call, builder, context, future).reply

    def _prepared(self, call: Call, builder: TurnBuilder) -> tuple[TurnContext, SamplingParams]:
        """Encode a call, and put what it asks of sampling in place of the defaults."""
        largest = max(call.penalties.logit_bias, default=0)
        if largest >= self._handler.renderer.codec.vocabulary:
            raise UsageError(f"logit_bias has the id {largest}, which is not a token.")
        context, sampling = self._handler.context(call, builder), self._sampling
        sampling = replace(
            sampling,
            max_new_tokens=call.max_tokens or sampling.max_new_tokens,
            temperature=sampling.temperature if call.temperature is None else call.temperature,
            top_p=call.top_p or sampling.top_p,
        )
        if call.top_k is not None:
            sampling = replace(sampling, top_k=call.top_k if call.top_k > 0 else None)
        names = context.name_ids() if call.required_tool == "" else []
        if names or call.penalties != Penalties():
            adjust = Adjustment(call.penalties, context.ids, sampling.temperature, names)
            sampling = replace(sampling, adjust=adjust)
        return context, self._handler.sampling(call, context, sampling)
