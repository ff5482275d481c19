"""Refuse the mistakes that a user of the engine may make."""

import math
from collections.abc import Sequence

from torch import Tensor

from afterword.chat.codec import Codec
from afterword.chat.pictures.picture import PictureToken
from afterword.errors import UsageError
from afterword.trajectory import Trajectory


def check_sampling(prompts: object, group_size: int, new_tokens: int, temperature: float) -> None:
    is_chat = isinstance(prompts, list) and any(
        isinstance(x, dict) and "role" in x for x in prompts
    )
    if isinstance(prompts, str | Trajectory) or is_chat:
        raise UsageError("sample takes a list of prompts. For one, give [prompt].")
    for name, value in (("group_size", group_size), ("max_new_tokens", new_tokens)):
        if not isinstance(value, int) or value < 1:
            raise UsageError(f"{name} cannot be {value!r}: it should be a whole number above 0.")
    if not 0 <= temperature < math.inf:
        raise UsageError(f"temperature cannot be {temperature!r}: it should be 0 or more.")


def check_trajectories(
    trajectories: Sequence[Trajectory], codec: Codec, fingerprint: str, needs_actions: bool
) -> None:
    if isinstance(trajectories, Trajectory) or not isinstance(trajectories, Sequence):
        raise UsageError(f"Give a list of trajectories, not a {type(trajectories).__name__}.")
    for index, trajectory in enumerate(trajectories):
        problem = _problem(trajectory, codec, fingerprint, needs_actions)
        if problem:
            raise UsageError(f"Trajectory {index} {problem}")
    temperatures = {trajectory.temperature or 1.0 for trajectory in trajectories}
    if needs_actions and len(temperatures) > 1:
        raise UsageError(
            f"These trajectories were sampled at the temperatures {sorted(temperatures)}. "
            "Make one call for each temperature."
        )


def check_loss(value: object, what: str) -> Tensor:
    """Return a user's loss, if it is one number that has a gradient."""
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"the shape {list(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.40}"
        raise UsageError(
            f"The loss must return a scalar tensor, and for {what} it returned {found}. "
            "Reduce the tokens' terms with .sum() or .mean()."
        )
    if not value.requires_grad:
        raise UsageError(
            f"The loss of {what} has no gradient. Compute it from the logprobs that it is given; "
            "to skip a trajectory, leave it out of the list."
        )
    return value.reshape(())


def check_step(has_gradient: bool) -> None:
    if not has_gradient:
        raise UsageError(
            "There is no gradient to step with. Call forward_backward, with at least one "
            "trajectory, before each optim_step."
        )


def check_lr(lr: float | None) -> None:
    if lr is not None and not 0 <= lr < math.inf:
        raise UsageError(f"lr cannot be {lr!r}: it should be 0 or more.")


def _problem(trajectory: object, codec: Codec, fingerprint: str, needs_actions: bool) -> str:
    if not isinstance(trajectory, Trajectory):
        return f"is a {type(trajectory).__name__}. Give what `sample` returns."
    cure = "Sample it with this engine, or encode its text with engine.tokenizer."
    if trajectory.tokenizer not in ("", fingerprint):
        return f"comes from another tokenizer, whose ids mean other text. {cure}"
    for row in trajectory.rows:
        ids = (*row.prompt_ids, *row.response_ids)
        if not row.prompt_ids:
            return "has no prompt_ids. It needs at least one, such as the BOS token's."
        if not all(0 <= x < codec.vocabulary or type(x) is PictureToken for x in set(ids)):
            return f"has ids outside this tokenizer's {codec.vocabulary:,} tokens. {cure}"
        if len(row.is_action) not in (0, len(row.response_ids)):
            return "must have one is_action flag for each of its response_ids, or none."
        if len(ids) > codec.context_limit():
            return f"has {len(ids):,} tokens, and the context holds {codec.context_length:,}."
    return "has no action to score." if needs_actions and not trajectory.action_ids else ""
