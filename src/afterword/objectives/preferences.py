"""The losses of learning from preference pairs, one for each pair. The caller averages."""

import torch.nn.functional as F
from torch import Tensor

from afterword._support.choices import DPOLoss
from afterword.errors import UsageError
from afterword.objectives._tensors import check_choice


def dpo_losses(
    logprobs: Tensor,
    ref_logprobs: Tensor,
    lengths: Tensor,
    *,
    loss: DPOLoss = "sigmoid",
    beta: float = 0.1,
    mean_chosen_length: float | None = None,
) -> Tensor:
    """Compute each pair's loss in Direct Preference Optimization (arXiv 2305.18290).

    Each tensor is [B, 2]: the chosen reply, then the rejected. Log-probs are sums over a reply's
    `lengths` tokens. With h = logprob - reference, and d the difference of h / length:

    | `sigmoid`      | -log sigmoid(beta (h_chosen - h_rejected))                  |
    | `sigmoid_norm` | -log sigmoid(beta d)                                        |
    | `ipo`          | (d - 1 / (2 beta))^2                                        |
    | `sft`          | -logprob_chosen / mean length, whose mean is one per token  |

    For a part of a batch, give `sft` the whole batch's `mean_chosen_length`.
    """
    check_choice("DPO loss", loss, DPOLoss)
    _check_pairs(logprobs=logprobs, ref_logprobs=ref_logprobs, lengths=lengths)
    if loss == "sft":
        return -logprobs[:, 0] / (mean_chosen_length or lengths[:, 0].to(logprobs).mean())
    ratios = logprobs - ref_logprobs.detach()
    chosen, rejected = (ratios if loss == "sigmoid" else ratios / lengths).unbind(1)
    if loss == "ipo":
        return (chosen - rejected - 1 / (2 * beta)).square()
    return -F.logsigmoid(beta * (chosen - rejected))


def reward_model_losses(
    scores: Tensor, margins: Tensor | None = None, *, center_coef: float = 0.0
) -> Tensor:
    """Compute each pair's Bradley-Terry loss from [B, 2] scores: the chosen, then the rejected.

    That is -log sigmoid(chosen - rejected - margin) + center_coef (chosen + rejected)^2.
    """
    _check_pairs(scores=scores)
    if margins is not None and margins.shape != scores.shape[:1]:
        raise UsageError(f"margins must have shape [{len(scores)}]; found {list(margins.shape)}.")
    chosen, rejected = scores.unbind(1)
    lead = chosen - rejected if margins is None else chosen - rejected - margins
    return -F.logsigmoid(lead) + center_coef * (chosen + rejected).square()


def _check_pairs(**tensors: Tensor) -> None:
    shape = (*next(iter(tensors.values())).shape[:1], 2)
    for name, tensor in tensors.items():
        if tensor.shape != shape:
            raise UsageError(
                f"{name} must be [B, 2], with a row for each pair; found {list(tensor.shape)}."
            )
