"""Call the user's own advantage function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from afterword.errors import UsageError
from afterword.objectives._tensors import check_tokens, masked, per_token
from afterword.user_code.containment import contained
from afterword.user_code.functions import Signature, describe, name_of

ADVANTAGE_ARGUMENTS = ["rewards", "group_ids", "response_mask"]


def own_advantages(
    function: Callable[..., Any], rewards: Tensor, group_ids: Tensor, mask: Tensor
) -> Tensor:
    """Call the user's advantage function, and return its checked result as [B, T]."""
    copies = [tensor.clone() for tensor in (rewards, group_ids, mask)]
    offered = dict(zip(ADVANTAGE_ARGUMENTS, copies, strict=True))
    try:
        with contained():
            result = torch.as_tensor(function(**Signature(function).select(offered)))
        advantages = per_token(result.detach().to(rewards), mask)
        check_tokens(mask, advantages=advantages)
    except Exception as error:
        raise UsageError(
            f"The advantage function {name_of(function)} failed: {describe(error)}"
        ) from error
    return masked(advantages, mask)
