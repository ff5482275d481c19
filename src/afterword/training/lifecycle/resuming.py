"""Restore a resumed run's settings, and refuse changes to its settings, model or data."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from afterword._support.json_types import JsonObject, JsonValue
from afterword.errors import UsageError
from afterword.runs import migrations
from afterword.settings.base import marked
from afterword.settings.config_file import relocated, storable, stored_file
from afterword.settings.run import overridden
from afterword.settings.training import TrainSettings
from afterword.settings.types import MAY_CHANGE
from afterword.training.run_spec import RunSpec


def resumed_values(stored: Mapping[str, JsonValue], given: Mapping[str, JsonValue]) -> JsonObject:
    """Merge a run's stored settings with those given on resuming it.

    Settings that are not given again are the run's own, as are the precisions that auto chose.
    """
    # How the run is spread over processes belongs to this launch, not to the run.
    launch = ["shard", "gather_for_sampling"]
    if "server" in given:  # a run may move to servers, or away from them
        launch += ["kv_cache_gb", "server_timeout"]
    own = {k: x for k, x in stored.items() if k not in launch}
    values = overridden(own, given)
    if values.get("precision") == "auto":
        values["precision"] = stored["precision"]
    if values.get("frozen_precision", "auto") == "auto":
        values["frozen_precision"] = stored["frozen_precision"]
    return values


def check_same_settings(
    request: RunSpec, config: Mapping[str, JsonValue], digested: Iterable[str], knows_model: bool
) -> None:
    """Refuse to resume if a setting that affects learning has changed.

    A setting that is newer than the run is missing from `stored`, and passes unless given.

    With `knows_model`, the checkpoint recognises its model, which may then have any new name.
    """
    folder, stored = Path(config["out"]), request.stored
    assert stored is not None
    earlier = storable(stored.values)
    moved = [relocated(stored, folder, always).values for always in (False, True)]
    idle = filter(request.settings.is_stored, request.settings.ignored())  # and so not in `config`
    for name in sorted({*earlier, *request.given} - {*marked(MAY_CHANGE), *digested, *idle}):
        was, now = earlier.get(name), config.get(name)
        if not any(_is_same(name, x.get(name), now, knows_model) for x in (earlier, *moved)):
            raise _refusal(f"{name} was {was!r} and is now {now!r}. Set it back")


def _is_same(name: str, was: JsonValue, now: JsonValue, knows_model: bool) -> bool:
    """Compare a setting's two values. A file that is gone may be given from another folder."""
    if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        return all(_is_same(name, *pair, knows_model) for pair in zip(was, now, strict=True))
    if isinstance(was, dict) and isinstance(now, dict):
        keys = (was.keys() | now.keys()) - (marked(MAY_CHANGE) if name == "tasks" else set())
        return all(_is_same(key, was.get(key), now.get(key), knows_model) for key in keys)
    if was == migrations.UNNAMED_TOOLS and name == "tools":
        return isinstance(now, list) and bool(now)
    old, new = stored_file(name, was), stored_file(name, now)
    if old and new and not old.exists():
        is_checked = knows_model and name in ("model", "tokenizer")
        return is_checked or Path(was).name == Path(now).name
    return bool(was == now)


def check_same_model(
    state: Mapping[str, JsonValue], identity: Mapping[str, JsonValue], name: str
) -> None:
    """Refuse to resume from a base model other than the one that the run began with."""
    for part, checksum in state.get("model", {}).items():  # format 1 has none
        if checksum and identity[part] != checksum:  # 0: none was frozen, towers included
            raise _refusal(
                f"the model {name} is not the base model that this run began with; "
                f"it differs in its {part}. Restore it"
            )


def check_same_data(
    state: Mapping[str, JsonValue], digests: Mapping[str, str], settings: TrainSettings
) -> None:
    """Refuse to resume if the data has changed, or `steps` is below the checkpoint's step."""
    steps = settings.run.steps
    for name, digest in state["digests"].items():
        if digests.get(name) == digest:
            continue
        source, version = settings.tables.get(name), state["format_version"]
        if source is None or not migrations.accepts_digest(
            digest, version, name, source, settings.inputs
        ):
            raise _refusal(f"the rows of {name} have changed since the checkpoint. Restore them")
    if steps < state["step"]:
        raise UsageError(f"Cannot resume: steps is {steps}, and {state['step']} are done already.")


def _refusal(cause_and_cure: str) -> UsageError:
    return UsageError(f"Cannot resume: {cause_and_cure}, or start a new run in another --out.")
