"""`afterword.train`: choose the method that the settings name, and run it."""

import os
import pkgutil
from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

from afterword.errors import UsageError
from afterword.keywords import TrainKeywords
from afterword.methods.offline.samples import as_rows
from afterword.methods.registry import ALGORITHMS
from afterword.methods.request import read_request
from afterword.runs.callback import Callback, Run
from afterword.training.train import plan_method, train_method

ConfigFile = str | os.PathLike[str] | None


@overload
def train(
    *,
    dry_run: Literal[False] = False,
    config: ConfigFile = None,
    callbacks: Sequence[Callback] = (),
    samples: Sequence[object] | None = None,
    rewards: Sequence[float] | None = None,
    **settings: Unpack[TrainKeywords],
) -> Run: ...
@overload
def train(
    *,
    dry_run: Literal[True],
    config: ConfigFile = None,
    callbacks: Sequence[Callback] = (),
    samples: Sequence[object] | None = None,
    rewards: Sequence[float] | None = None,
    **settings: Unpack[TrainKeywords],
) -> dict[str, Any]: ...
def train(
    *,
    dry_run: bool | None = None,
    config: ConfigFile = None,
    callbacks: Sequence[Callback] = (),
    samples: Sequence[object] | None = None,
    rewards: Sequence[float] | None = None,
    **settings: Unpack[TrainKeywords],
) -> Run | dict[str, Any]:
    """Train `model` on `data` from `reward`, and leave the run in the folder `out`.

    Settings are the command's flags, with underscores; they win over those in the TOML file
    `config`. `model`, `tokenizer`, `data` and `reward` may be names or live objects. A live model
    is trained in place. For offline training, `samples` and `rewards` can stand for `data`.
    With `dry_run`, it loads no weights, and returns the plan for memory.
    """
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UsageError(f"callbacks must be afterword.Callback objects; found {callback!r}.")
    defaults = {}
    if samples is not None or rewards is not None:
        if samples is None or settings.get("data") is not None:
            raise UsageError("Give data, or samples with rewards. A reward function is `reward`.")
        defaults, settings["data"] = {"algorithm": "ilql"}, as_rows(samples, rewards)
    request = read_request(defaults, config, {**settings, "dry_run": dry_run})
    build = pkgutil.resolve_name(ALGORITHMS[request.settings.run.algorithm].builder)
    if request.settings.run.dry_run:
        return plan_method(build, request)
    return train_method(build, request, callbacks)
