"""Serve a model through OpenAI's and Anthropic's APIs, without training it."""

import logging
import os
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from afterword.chat.renderer import Renderer
from afterword.endpoint import check_installed
from afterword.errors import UsageError
from afterword.inference.decoding import OpenedModel, check_one_guidance
from afterword.inference.settings import ServeSettings
from afterword.model.pictures import allow_pictures
from afterword.rollouts.agents.handler import RequestHandler
from afterword.sampling.fairness import FairRunner
from afterword.sampling.sampler import PolicySampler

log = logging.getLogger(__name__)

_PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


class Server:
    """An endpoint for a model. It listens at once, and answers while a thread is in `run`."""

    def __init__(self, given: ServeSettings, opened: OpenedModel) -> None:
        check_installed("llguidance")
        from afterword.endpoint.server import Endpoint, is_loopback
        from afterword.inference.served.answering import ServedModel

        given = opened.with_prompting(given)
        key = given.api_key or os.environ.get("AFTERWORD_API_KEY") or None
        if key is None and not is_loopback(given.host):
            raise UsageError(
                f"Other machines can reach the host {given.host!r}, so it needs a key: give "
                "--api-key, or set AFTERWORD_API_KEY."
            )
        check_one_guidance(given.guided)
        ((_, sampling),) = opened.samplings(given.sampling, given.guided)
        allow_pictures(opened.policy, are_certain=False)
        self._sampler, codec = PolicySampler(opened.policy, FairRunner), opened.policy.codec
        with ExitStack() as stack:
            if not (template := codec.tokenizer.chat_template):
                log.warning("The model has no chat template, so it continues the messages' text.")
                stack.callback(setattr, codec.tokenizer, "chat_template", template)
                codec.tokenizer.chat_template = _PLAIN_TEMPLATE
            renderer = Renderer(codec, given.inputs.chat_template_kwargs)
            handler = RequestHandler(renderer, system_prompt=given.inputs.system_prompt)
            model = ServedModel(self._sampler, handler, sampling, given.policy.seed)
            name = given.policy.model if isinstance(given.policy.model, str) else "model"
            endpoint = Endpoint(name, given.host, given.port)
            stack.callback(endpoint.close)
            endpoint.admit(key, model.answer)
            self.url, self.close = endpoint.url, stack.pop_all().close

    def run(self, until: Future[Any]) -> None:
        """Sample on this thread until a future is done."""
        with self._sampler.serving():
            while not until.done():
                try:
                    self._sampler.wait([until])
                except Exception as error:  # the sampler has let its callers go, and starts afresh
                    log.warning("Gave up the calls that were being answered: %r", error)
