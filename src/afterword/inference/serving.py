"""Serve a model through OpenAI's API, without training it."""

import asyncio
import ipaddress
import itertools
import logging
import os
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from afterword.endpoint import check_installed
from afterword.endpoint.calls import Call, Deliver
from afterword.errors import UsageError
from afterword.inference.decoding import Decoder, check_one_guidance
from afterword.inference.settings import ServeSettings
from afterword.rollouts.agents.answerer import Answerer
from afterword.rollouts.builder import Builder
from afterword.rollouts.renderer import Renderer
from afterword.sampling.sampler import PolicySampler

log = logging.getLogger(__name__)

_PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_LEAST_TEMPERATURE = 1e-4  # below it is greedy, as dividing by less could overflow a whole batch


class Server:
    """An endpoint for a model. It listens at once, and answers while a thread is in `run`."""

    def __init__(self, given: ServeSettings, decoder: Decoder) -> None:
        check_installed()
        from afterword.endpoint.server import Endpoint

        key = given.api_key or os.environ.get("AFTERWORD_API_KEY") or None
        if key is None and not _is_loopback(given.host):
            raise UsageError(
                f"Other machines can reach the host {given.host!r}, so it needs a key: give "
                "--api-key, or set AFTERWORD_API_KEY."
            )
        check_one_guidance(given)
        ((_, self._sampling),) = decoder.samplings(given)
        self._sampler, codec = PolicySampler(decoder.policy), decoder.policy.codec
        self._seeds = ((given.seed, number) for number in itertools.count(1))
        with ExitStack() as stack:
            if not (template := codec.tokenizer.chat_template):
                log.warning("The model has no chat template, so it continues the messages' text.")
                stack.callback(setattr, codec.tokenizer, "chat_template", template)
                codec.tokenizer.chat_template = _PLAIN_TEMPLATE
            self._answerer = Answerer(Renderer(codec, given.chat_template_kwargs))
            name = given.model if isinstance(given.model, str) else "model"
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
                except (RuntimeError, MemoryError) as error:
                    log.warning("Gave up the calls that were being answered: %s", error)

    async def _answer(self, call: Call) -> Deliver:
        asked: dict[str, Any] = {"max_new_tokens": call.max_tokens, "top_p": call.top_p}
        if call.temperature is not None:
            asked["temperature"] = 0 if call.temperature < _LEAST_TEMPERATURE else call.temperature
        sampling = replace(self._sampling, **{k: x for k, x in asked.items() if x is not None})
        seed = next(self._seeds) if call.seed is None else (call.seed,)
        builder = Builder(self._answerer.renderer)
        exchange = self._answerer.submit(call, builder, self._sampler, sampling, seed)
        await asyncio.wrap_future(exchange.future)
        return lambda: exchange.reply


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
