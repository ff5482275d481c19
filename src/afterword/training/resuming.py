"""What a resumed run takes from its folder, and what it may not change."""

from collections.abc import Mapping
from typing import Any

from afterword.errors import UsageError

# None of these changes what is learned. Data is compared by its rows, not by its name.
_MAY_CHANGE = frozenset(
    [
        "out",
        "resume",
        "memory",
        "steps",
        "data",
        "eval_data",
        "eval_every",
        "checkpoint_every",
        "keep_checkpoints",
        "trackers",
        "quiet",
        "report",
        "device",
        "max_batch_tokens",
        "activation_checkpointing",
        "fast_path",
        "shard",
        "gather_for_sampling",
        "rollouts",
        "reward_timeout",
        "env_timeout",
    ]
)


def resumed_values(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that are not given again are the run's own, as is the precision that auto chose."""
    # How the run is spread over processes belongs to this launch, not to the run.
    own = {k: x for k, x in stored.items() if k not in ("shard", "gather_for_sampling")}
    values = {**own, **given}
    if values.get("precision") == "auto":
        values["precision"] = stored["precision"]
    return values


def check_same_settings(
    stored: Mapping[str, Any], config: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    """A setting that is newer than the run is missing from `stored`, and passes unless given."""
    for name in sorted((stored.keys() | given.keys()) - _MAY_CHANGE):
        if stored.get(name) != config.get(name):
            raise UsageError(
                f"Cannot resume: {name} was {stored.get(name)!r} and is now {config.get(name)!r}. "
                "Set it back, or start a new run in another --out."
            )


def check_same_data(state: Mapping[str, Any], digests: Mapping[str, str], steps: int) -> None:
    for name, digest in state["digests"].items():
        if digests.get(name) != digest:
            raise UsageError(
                f"Cannot resume: the rows of {name} have changed since the checkpoint. "
                "Restore them, or start a new run in another --out."
            )
    if steps < state["step"]:
        raise UsageError(f"Cannot resume: steps is {steps}, and {state['step']} are done already.")
