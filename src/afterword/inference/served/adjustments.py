"""Change a served call's logits as it asks: by penalties, a grammar, a budget and `min_p`."""

import math
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from afterword.chat.codec import Ids
from afterword.chat.context import TurnContext
from afterword.chat.pictures.picture import without_pictures
from afterword.chat.replies import open_thinking
from afterword.endpoint.calls import Penalties
from afterword.inference.served.constraints import Constraint
from afterword.settings.sampling import THINK_TAGS


class ThinkingBudget:
    """Writes the closing tag for a sequence that is still thinking after so many tokens."""

    def __init__(self, context: TurnContext, tokens: int) -> None:
        self._context, self._tokens = context, tokens
        self._closing: list[int] = []  # the tokens that are still to be written

    def forced(self, drawn: list[int]) -> int | None:
        """Return the token that must come next, if one must."""
        if len(drawn) == self._tokens:
            self._closing = self._closing_ids(drawn)
        elif drawn[-1:] == self._closing[:1]:
            self._closing = self._closing[1:]
        return self._closing[0] if self._closing else None

    def _closing_ids(self, drawn: list[int]) -> list[int]:
        context, codec = self._context, self._context.renderer.codec
        text = open_thinking(context.text) + context.opener + codec.decode(drawn)
        for opener, closer in THINK_TAGS:
            if text.lstrip().startswith(opener) and closer not in text:
                (ids,) = codec.encode_after([(text, closer)])
                return list(ids)
        return []


@dataclass(frozen=True)
class Adjustment:
    """One sequence's `adjust`. Rollouts have none, as they must come from the policy itself."""

    asked: Penalties
    prompt_ids: Ids
    temperature: float
    constraint: Constraint | None
    budget: ThinkingBudget | None

    def __call__(self, logits: Tensor, drawn: list[int]) -> Tensor:
        logits = self._penalised(logits.clone(), drawn)
        if self.constraint:
            barred = self.constraint.barred(drawn).to(logits.device)
            if logits.masked_fill_(barred, -torch.inf).max() == -torch.inf:
                logits.masked_fill_(~barred, 0)  # guidance or forbidden pairs had left none
        forced = self.budget.forced(drawn) if self.budget else None
        if forced is not None and logits[forced].isfinite():  # a grammar may first end a character
            logits.fill_(-torch.inf)[forced] = 0
        if self.asked.min_p:
            least = logits.max() + self.temperature * math.log(self.asked.min_p)
            logits.masked_fill_(logits < least, -torch.inf)
        return logits

    def _penalised(self, logits: Tensor, drawn: list[int]) -> Tensor:
        asked = self.asked
        if asked.repetition_penalty != 1:
            seen = without_pictures({*self.prompt_ids, *drawn})
            own, penalty = logits[seen], asked.repetition_penalty
            logits[seen] = torch.where(own > 0, own / penalty, own * penalty)
        shifts = dict(asked.logit_bias)
        if asked.presence_penalty or asked.frequency_penalty:
            for token, count in Counter(drawn).items():
                penalty = asked.presence_penalty + count * asked.frequency_penalty
                shifts[token] = shifts.get(token, 0) - penalty
        if shifts:
            logits[list(shifts)] += logits.new_tensor(list(shifts.values()))
        return logits
