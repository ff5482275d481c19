"""Change a served call's logits as it asks: by biases, penalties, `min_p` and a required tool."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from afterword.chat.codec import Ids
from afterword.endpoint.calls import Penalties


@dataclass(frozen=True)
class Adjustment:
    """A `Sampling.adjust`. Rollouts have none, as they must come from the policy itself."""

    asked: Penalties
    prompt_ids: Ids
    temperature: float
    openings: Sequence[Ids]  # if there are any, the completion begins with one of them

    def __call__(self, logits: Tensor, drawn: list[int]) -> Tensor:
        asked, logits = self.asked, logits.clone()
        if asked.repetition_penalty != 1:
            seen = list({*self.prompt_ids, *drawn})
            own, penalty = logits[seen], asked.repetition_penalty
            logits[seen] = torch.where(own > 0, own / penalty, own * penalty)
        shifts = dict(asked.logit_bias)
        for token, count in Counter(drawn).items():
            penalty = asked.presence_penalty + count * asked.frequency_penalty
            shifts[token] = shifts.get(token, 0) - penalty
        if shifts:
            logits[list(shifts)] += logits.new_tensor(list(shifts.values()))
        allowed = self._allowed(drawn)
        if allowed and logits[allowed].isfinite().any():
            kept = logits[allowed]
            logits.fill_(-torch.inf)[allowed] = kept
        if asked.min_p:
            least = logits.max() + self.temperature * math.log(asked.min_p)
            logits.masked_fill_(logits < least, -torch.inf)
        return logits

    def _allowed(self, drawn: list[int]) -> list[int]:
        """List the tokens that go on with an opening. Once one is complete, there are none."""
        count = len(drawn)
        rests = [ids[count:] for ids in self.openings if list(ids[:count]) == drawn]
        return list({rest[0] for rest in rests}) if all(rests) else []
