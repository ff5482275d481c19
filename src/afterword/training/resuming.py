"""What a resumed run takes from its folder, and what it may not change."""

import logging
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from afterword.data.legacy import is_legacy_digest
from afterword.errors import UsageError
from afterword.model.policy import Policy
from afterword.settings.config_file import Config, relocated, storable, stored_file
from afterword.settings.run import TrainSettings

log = logging.getLogger(__name__)

# None of these changes what is learned. Data is compared by its rows, not by its name.
_MAY_CHANGE = """out resume steps data eval_data header eval_every checkpoint_every keep_checkpoints
trackers quiet report device max_batch_tokens activation_checkpointing fast_path shard
gather_for_sampling reward_timeout reward_workers env_timeout"""


@dataclass
class Request:
    """What a call of `train` asks for."""

    settings: TrainSettings
    given: set[str]  # the settings named in this call
    chosen: set[str]  # those that the user has set, now or before a resume
    stored: Config | None  # of the run that it resumes

    def config(self, in_effect: dict[str, Any]) -> Config:
        """Split the values in effect into the user's and the derived."""
        given = {name: x for name, x in in_effect.items() if name in self.chosen}
        return Config(given, {name: x for name, x in in_effect.items() if name not in given})


def resumed_values(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that are not given again are the run's own, as is the precision that auto chose."""
    # How the run is spread over processes belongs to this launch, not to the run.
    own = {k: x for k, x in stored.items() if k not in ("shard", "gather_for_sampling")}
    values = {**own, **given}
    if values.get("precision") == "auto":
        values["precision"] = stored["precision"]
    return values


def check_same_settings(
    request: Request, config: Mapping[str, Any], digested: Iterable[str], knows_model: bool
) -> None:
    """A setting that is newer than the run is missing from `stored`, and passes unless given.

    With `knows_model`, the checkpoint recognises its model, which may then have any new name.
    """
    folder, stored = Path(config["out"]), request.stored
    assert stored is not None
    earlier = storable(stored.values)
    moved = [relocated(stored, folder, always).values for always in (False, True)]
    for name in sorted({*earlier, *request.given} - {*_MAY_CHANGE.split(), *digested}):
        was, now = earlier.get(name), config.get(name)
        if any(_is_same(name, x.get(name), now, knows_model) for x in (earlier, *moved)):
            continue
        raise UsageError(
            f"Cannot resume: {name} was {was!r} and is now {now!r}. "
            "Set it back, or start a new run in another --out."
        )


def _is_same(name: str, was: Any, now: Any, knows_model: bool) -> bool:
    """A file that is gone may be given again from another folder."""
    if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        return all(_is_same(name, *pair, knows_model) for pair in zip(was, now, strict=True))
    if isinstance(was, dict) and isinstance(now, dict):
        keys = was.keys() | now.keys()
        return all(_is_same(key, was.get(key), now.get(key), knows_model) for key in keys)
    old, new = stored_file(name, was), stored_file(name, now)
    if old and new and not old.exists():
        is_checked = knows_model and name in ("model", "tokenizer")
        return is_checked or Path(was).name == Path(now).name
    return bool(was == now)


def model_identity(policy: Policy) -> dict[str, Any]:
    """Checksums of what a checkpoint does not hold: the frozen weights and the tokenizer."""
    checksum = 0
    for parameter in policy.parameters():
        if not parameter.requires_grad:
            values = parameter.detach().cpu().flatten().contiguous()
            checksum = zlib.crc32(values.view(torch.uint8).numpy().data, checksum)
    return {"frozen weights": checksum, "tokenizer": policy.codec.identity()["tokenizer"]}


def check_same_model(state: Mapping[str, Any], identity: Mapping[str, Any], name: str) -> None:
    for part, checksum in state.get("model", {}).items():  # format 1 has none
        if identity[part] != checksum:
            raise UsageError(
                f"Cannot resume: the model {name} is not the base model that this run began with; "
                f"it differs in its {part}. Restore it, or start a new run in another --out."
            )


def check_same_data(state: Mapping[str, Any], digests: Mapping[str, str], settings: Any) -> None:
    steps = settings.steps
    for name, digest in state["digests"].items():
        if digests.get(name) == digest:
            continue
        source = settings.table_source(name) if state["format_version"] == 1 else None
        if source is not None and is_legacy_digest(digest, source, settings):
            log.warning("%s is unchanged, but is now read more exactly than at the start.", name)
        else:
            raise UsageError(
                f"Cannot resume: the rows of {name} have changed since the checkpoint. "
                "Restore them, or start a new run in another --out."
            )
    if steps < state["step"]:
        raise UsageError(f"Cannot resume: steps is {steps}, and {state['step']} are done already.")
