"""`afterword.load`: a model that is loaded once, and used many times."""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, Unpack

import numpy as np

from afterword._support.generators import kept_generators
from afterword.errors import UsageError
from afterword.inference.decoding import OpenedModel
from afterword.inference.generate import stream_completions
from afterword.inference.serving import Server
from afterword.inference.settings import GenerateSettings, ServeSettings
from afterword.keywords import ModelKeywords
from afterword.settings.model import ModelSettings


class LoadedModel:
    """What `load` returns."""

    def __init__(self, opened: OpenedModel) -> None:
        self._opened, self._is_serving = opened, False
        self._calls = itertools.count()

    @kept_generators()
    def generate(self, prompt: object = None, **settings: object) -> list[dict[str, Any]]:
        """Complete a prompt, a chat or a list of them, as `afterword.generate` does.

        Each call draws new samples, unless it is given a `seed`.
        """
        given = GenerateSettings.parse(self._with_model(settings | {"prompt": prompt}))
        return list(stream_completions(given, self._opened))

    @contextmanager
    def serve(self, **settings: object) -> Iterator[str]:
        """Serve the model in the background, by default on a free port; yield its base URL."""
        given = ServeSettings.parse(self._with_model({"port": 0} | settings))
        left: Future[None] = Future()
        with closing(Server(given, self._opened)) as server, ThreadPoolExecutor(1) as thread:
            running, self._is_serving = thread.submit(server.run, left), True
            try:
                yield server.url
            finally:
                left.set_result(None)
                self._is_serving = False
        running.result()

    def _with_model(self, settings: dict[str, Any]) -> dict[str, Any]:
        if self._is_serving:
            raise UsageError("This model is being served. Call its endpoint, or leave `serve`.")
        for name in settings.keys() & ModelSettings.fields().keys() - {"seed"}:
            raise UsageError(f"{name} would be ignored: give it to afterword.load.")
        own = self._opened.settings
        seed = self._next_seed() if settings.get("seed") is None else settings["seed"]
        # A default that has no effect would be refused, as if the user had given it.
        kept = {name: value for name, value in own.flat().items() if name not in own.ignored()}
        return kept | settings | {"seed": seed}

    def _next_seed(self) -> int:
        """Return the load's own seed at first, and then others that follow from it."""
        seed, call = self._opened.settings.seed, next(self._calls)
        return int(np.random.SeedSequence((seed, call)).generate_state(1)[0]) if call else seed


@kept_generators()
def load(model: object, **settings: Unpack[ModelKeywords]) -> LoadedModel:
    """Load a model or a run, for `generate` and `serve`. It takes the settings under Model."""
    opened = OpenedModel(ModelSettings.parse({**settings, "model": model}))
    _ = opened.policy, opened.heads  # now, and not at the first call
    return LoadedModel(opened)
