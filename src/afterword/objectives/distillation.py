"""On-policy distillation's loss at each position. The caller averages.

Its sampled form, which needs one number a token, is `kl_estimate` with `reverse` or `k2`.
"""

from torch import Tensor

from afterword.errors import UsageError

LOWEST_LOGPROB = -1e4  # stands for -inf, which would give NaN times a probability of 0


def reverse_kl(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Compute KL(policy || teacher) over the last axis. No gradient reaches the teacher."""
    if logits.shape != teacher_logits.shape:
        raise UsageError(
            f"teacher_logits must have the shape of logits, {list(logits.shape)}; "
            f"found {list(teacher_logits.shape)}."
        )
    logprobs = logits.log_softmax(-1).clamp(min=LOWEST_LOGPROB)
    teacher_logprobs = teacher_logits.detach().log_softmax(-1).clamp(min=LOWEST_LOGPROB)
    return (logprobs.exp() * (logprobs - teacher_logprobs)).sum(-1)
