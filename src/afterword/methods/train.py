"""`afterword.train`: choose the method that the settings name, and run it."""

import os
import pkgutil
from collections.abc import Sequence
from typing import Any

from afterword.errors import UsageError
from afterword.methods.offline.samples import as_rows
from afterword.methods.registry import ALGORITHMS
from afterword.methods.request import read_request
from afterword.runs.callback import Callback, Run
from afterword.training.train import train_method


def train(
    *,
    config: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
    samples: Sequence[Any] | None = None,
    rewards: Sequence[float] | None = None,
    **settings: Any,
) -> Run:
    """Train `model` on `data` from `reward`, and leave the run in the folder `out`.

    Settings are the command's flags, with underscores; they win over those in the TOML file
    `config`. `model`, `tokenizer`, `data` and `reward` may be names or live objects. A live model
    is trained in place. For offline training, `samples` and `rewards` can stand for `data`.
    """
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UsageError(f"callbacks must be afterword.Callback objects; found {callback!r}.")
    defaults = {}
    if samples is not None or rewards is not None:
        if samples is None or settings.get("data") is not None:
            raise UsageError("Give data, or samples with rewards. A reward function is `reward`.")
        defaults, settings["data"] = {"algorithm": "ilql"}, as_rows(samples, rewards)
    request = read_request(defaults, config, settings)
    build = pkgutil.resolve_name(ALGORITHMS[request.settings.algorithm].builder)
    return train_method(build, request, callbacks)
