"""A KL term that keeps the model's own replies where the memory has nothing to say.

It needs no data: given the opening of a user's turn, a chat model writes a query itself.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from afterword._support import seeds
from afterword.engine.batch import BatchLoss, TrainBatch
from afterword.engine.engine import Engine
from afterword.methods.memory.policy import Answer, MemoryPolicy
from afterword.methods.memory.settings import MemorySettings
from afterword.model.paths import Scores
from afterword.objectives import kl_estimate
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler
from afterword.training.method import Stateful
from afterword.trajectory import Trajectory, padded

_QUERY_TOKENS, _REPLY_TOKENS = 48, 32
_EPISODES_PER_REPLY = 4
# Sampling a chat costs several times as much as training on it, so each is used a few times.
_STEPS_PER_PASS, _PASSES = 16, 4
_MARK = "<the query>"
_STORED = ("prompt_ids", "response_ids", "sampler_logprobs")


class Retention(Stateful):
    """Samples ordinary chats with no memory, and holds the model to their replies with one."""

    def __init__(
        self, memory_policy: MemoryPolicy, coef: float, settings: MemorySettings, engine: Engine
    ) -> None:
        self.policy, self.renderer = memory_policy.policy, memory_policy.renderer
        self.coef, self.seed, self.engine = coef, settings.policy.seed, engine
        self.count = -(-settings.run.prompts_per_step // _EPISODES_PER_REPLY)
        turn = memory_policy.exchange(
            _MARK, None, settings.inputs.system_prompt, "The system prompt", {}
        )
        self.opening, _, self.closing = turn.prompt.partition(_MARK)
        self._chats: list[dict[str, Any]] = []

    def replies(self, answers: Sequence[Any], step: int) -> list[Trajectory]:
        """Take a step's replies, and give each the memory that one of `answers` read."""
        seed = (self.seed, seeds.RETENTION, step)
        if (step - 1) % (_STEPS_PER_PASS * _PASSES) == 0:
            self._chats = self._new_chats(seed)
        chats = self._chats[(step - 1) % _STEPS_PER_PASS :: _STEPS_PER_PASS]
        places = np.random.default_rng(seed).integers(len(answers), size=len(chats))
        return [
            Answer(**chat, past=answers[place].past, written=answers[place].written)
            for chat, place in zip(chats, places, strict=True)
        ]

    def backward(self, replies: list[Trajectory]) -> float:
        """Add the gradient of the term, and return its KL in nats a token."""
        batch = TrainBatch(replies, self.policy)
        own = batch.table(lambda reply: reply.sampler_logprobs)
        tokens, kl = int(batch.mask.sum()), batch.zeros(1)

        def loss(part: list[int], scores: Scores) -> Tensor:
            mask = batch.mask[part]
            # Negated, since here the reference has sampled: this is KL(no memory || memory).
            terms = kl_estimate(-padded(scores.logprobs, mask), -own[part], mask, "k3", check=False)
            estimate = terms.sum() / tokens
            kl.add_(estimate.detach())
            return self.coef * estimate

        self.engine.forward_backward(replies, BatchLoss(self.policy, loss, [kl]))
        return kl.item()

    def state(self) -> dict[str, Any]:
        return {"retained_chats": self._chats}

    def restore(self, state: dict[str, Any]) -> None:
        self._chats = [{k: tuple(x[k]) for k in _STORED} for x in state["retained_chats"]]

    def _new_chats(self, seed: tuple[int, ...]) -> list[dict[str, Any]]:
        openings = [self.opening.rstrip(" ")] * self.count * _STEPS_PER_PASS
        queries = self._sample(openings, _QUERY_TOKENS, (*seed, 0))
        prompts = [self.opening + query.completion.strip() + self.closing for query in queries]
        replies = self._sample(prompts, _REPLY_TOKENS, (*seed, 1))
        return [{name: tuple(getattr(reply, name)) for name in _STORED} for reply in replies]

    def _sample(self, texts: list[str], tokens: int, seed: tuple[int, ...]) -> list[Trajectory]:
        """Continue each text with no memory. A short context keeps only the text's end."""
        context = self.policy.codec.context_limit()
        tokens = min(tokens, context // 2)
        prompts = [ids[tokens - context :] for ids in self.renderer.encode(texts)]
        requests = [SampleRequest(ids, (*seed, place)) for place, ids in enumerate(prompts)]
        processes = self.engine.processes
        own = processes.shares(requests)[processes.rank]
        with self.policy.fixed_weights(sampling=True):
            sampled = PolicySampler(self.policy).sample(own, SamplingParams(tokens)) if own else []
        return processes.gather(sampled)
