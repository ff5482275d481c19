"""The sizes of the largest step that a source can give one process."""

import heapq
import math
from dataclasses import dataclass
from operator import truediv

from afterword.model.policy import Policy
from afterword.sampling.runner import BLOCK_TOKENS
from afterword.training.method import Workload


@dataclass(frozen=True)
class StepSizes:
    """One process's share of a step, if it meets the longest rows and no completion ends early."""

    longest_prompt: int = 0
    longest: int = 0  # sequence
    tokens: int = 0
    action_share: float = 1.0  # of a pass's tokens, those that have logits
    decoded: int = 0  # sequences at one time
    cached: int = 0  # their tokens

    @classmethod
    def of(cls, work: Workload | None, policy: Policy, processes: int, slots: int) -> "StepSizes":
        """Size a workload, where the sampler decodes at most `slots` sequences together."""
        if work is None or not work.lengths:
            return cls()
        rows, new = math.ceil(work.rows / processes), work.new_tokens
        lengths = heapq.nlargest(rows, work.lengths)
        lengths = (lengths * math.ceil(rows / len(lengths)))[:rows]  # a short file comes round
        count = rows * work.group_size
        longest, tokens = lengths[0] + new, sum(lengths) + count * new
        if not policy.path.shares_prompts or policy.layer_hook:
            tokens = count * longest
        if not new:
            shares = map(truediv, work.actions, work.lengths)
            return cls(0, longest, tokens, max(shares, default=1.0))
        share = work.group_size * new / (lengths[0] + work.group_size * new)
        share = max(share, count * new / tokens)
        decoded = min(count * work.rounds, slots)
        prompts = sum((lengths * work.rounds)[: math.ceil(decoded / work.group_size)])
        cached = prompts + decoded * (new + 2 * BLOCK_TOKENS)  # a sequence's end blocks are its own
        return cls(lengths[0], longest, tokens, share, decoded, cached)

    def pass_tokens(self, limit: int) -> int:
        """Return the most tokens in one pass. It holds at least one sequence, however long."""
        return min(max(limit, self.longest), self.tokens)
