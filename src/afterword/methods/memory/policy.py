"""A policy with a memory: it answers from a query and a state, and writes the finished turn."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from afterword.data.chats import Chat
from afterword.methods.memory.hooks import Encoding, Reading, attached_layers
from afterword.methods.memory.networks import Memory
from afterword.model.packing import Ids
from afterword.model.policy import Policy
from afterword.rollouts.renderer import Exchange, Renderer
from afterword.rollouts.replies import open_thinking, without_empty_thinking
from afterword.sampling.interface import Request, Sampling
from afterword.sampling.sampler import PolicySampler
from afterword.trajectory import Row, Trajectory

_MOST_KEPT = 2**26  # numbers, in all the features that are kept for a whole run


@dataclass(eq=False)
class Past:
    """All that went into one episode's memory, so that training can write it again."""

    seed: tuple[int, ...]  # of its reset
    writes: list[Ids]
    carried: int = 0  # this many of the writes are another episode's, and take no gradient


@dataclass(kw_only=True)
class Answer(Trajectory):
    """One turn. Its `group` is its episode."""

    past: Past
    written: int  # how many of the past's writes it could read
    pooled: Tensor | None = None  # the mean slot of each bank that it read, for the critic


class MemoryPolicy:
    def __init__(self, policy: Policy, memory: Memory, template_arguments: dict[str, Any]) -> None:
        self.policy, self.memory = policy, memory.to(policy.device)
        self.renderer = Renderer(policy.codec, template_arguments)
        self.layers = attached_layers(policy.network, memory.shape.banks)
        self._features: dict[Ids, Tensor] = {}
        self._kept: dict[Ids, Tensor] = {}

    def exchange(
        self,
        query: str,
        answer: str | None,
        system: str | None,
        where: str,
        arguments: dict[str, Any],
    ) -> Exchange:
        """A turn as text. A statement has no answer. `arguments` are for the chat template."""
        tokenizer = self.policy.codec.tokenizer
        if not tokenizer.chat_template:
            reply = "" if answer is None else f" {answer}{tokenizer.eos_token}"
            return Exchange((f"{system}\n" if system else "") + f"Q: {query}\nA:", reply)
        messages = [{"role": "system", "content": system}] if system else []
        chat = Chat([*messages, {"role": "user", "content": query}], arguments, where)
        prompt = self.renderer.prompt(chat)
        if answer is None:
            return Exchange(prompt, "")
        chat.messages.append({"role": "assistant", "content": answer})
        reply = self.renderer.replies.written(chat, prompt)
        return Exchange(prompt, reply if open_thinking(prompt) else without_empty_thinking(reply))

    def ids(self, exchanges: Sequence[Exchange]) -> list[tuple[Ids, Ids]]:
        """Of each turn's prompt and answer."""
        prompts = self.renderer.encode([exchange.prompt for exchange in exchanges])
        return list(zip(prompts, self.policy.codec.encode_after(exchanges), strict=True))

    @torch.no_grad()
    def answer(
        self, requests: Sequence[Request], sampling: Sampling, states: Tensor
    ) -> list[Trajectory]:
        hook = Reading(self.memory, self.layers, states)
        return PolicySampler(self.policy).sample(requests, sampling, hook)

    def write(self, states: Tensor, rows: Sequence[int], turns: Sequence[Ids]) -> Tensor:
        """The states, with a turn written to each of `rows`."""
        if not rows:
            return states
        self.encode(turns)
        places = torch.tensor(rows, device=states.device)
        features = [self._features[ids] for ids in turns]
        return states.index_copy(0, places, self.memory.write(states[places], features))

    def encode(self, turns: Iterable[Ids]) -> None:
        """Find what the writers see of each new turn. That is kept until `forget`."""
        new = [ids for ids in dict.fromkeys(turns) if ids not in self._features]
        self._features |= zip(new, map(_features, self._read_alone(new)), strict=True)

    def centre_on(self, turns: Sequence[tuple[Ids, Ids]]) -> None:
        """Fit a new memory to some typical turns, each a query and its answer."""
        read = self._read_alone([query + answer for query, answer in turns])
        pairs = zip(read, turns, strict=True)
        ends = [layers[len(query) - 1, 1:] for layers, (query, answer) in pairs if answer]
        self.memory.centre_on(torch.stack(ends), _features(torch.cat(read)))

    @torch.no_grad()
    def _read_alone(self, turns: Sequence[Ids]) -> list[Tensor]:
        rows, read = [Trajectory(prompt_ids=ids, response_ids=(0,)) for ids in turns], []
        for part in self.policy.micro_batches(rows):
            hook = Encoding(self.policy.network.get_input_embeddings(), self.layers)
            with self.policy.fixed_weights():
                self.policy.path.outputs([Row(turns[index], (0,)) for index in part], hook)
            read += [x[: len(turns[index])] for index, x in zip(part, hook.rows, strict=True)]
        return read

    def forget(self) -> None:
        self._features = dict(self._kept)

    def keep(self, turns: Iterable[Ids]) -> None:
        """For a model that never changes: read these turns once and for all, if they are few.

        A cache that filled as it went would round differently after a resume.
        """
        distinct, shape = dict.fromkeys(turns), self.memory.shape
        if sum(map(len, distinct)) * shape.banks * shape.model_width <= _MOST_KEPT:
            self.encode(distinct)
            self._kept = dict(self._features)

    def replay(self, rows: Sequence[Any]) -> Reading:
        """The state that each answer read, written again, with gradient through every write."""
        needed: dict[Past, int] = {}
        for row in rows:
            needed[row.past] = max(needed.get(row.past, 0), row.written)
        pasts = list(needed)
        self.encode(ids for past in pasts for ids in past.writes[: needed[past]])
        timeline = [self.starts(pasts)]
        for turn in range(max(needed[past] - past.carried for past in pasts)):
            live = [i for i, past in enumerate(pasts) if past.carried + turn < needed[past]]
            turns = [pasts[i].writes[pasts[i].carried + turn] for i in live]
            timeline.append(self.write(timeline[-1], live, turns))
        places = {past: place for place, past in enumerate(pasts)}
        times = [row.written - row.past.carried for row in rows]
        states = torch.stack(timeline)[times, [places[row.past] for row in rows]]
        return Reading(self.memory, self.layers, states)

    def starts(self, pasts: Sequence[Past]) -> Tensor:
        """Each episode's state before its own first turn."""
        empty = states = torch.stack([self.memory.reset(past.seed) for past in pasts])
        with torch.no_grad():
            for turn in range(max(past.carried for past in pasts)):
                live = [place for place, past in enumerate(pasts) if turn < past.carried]
                states = self.write(states, live, [pasts[place].writes[turn] for place in live])
        is_carried = torch.tensor([past.carried > 0 for past in pasts], device=empty.device)
        return torch.where(is_carried[:, None, None, None], states, empty)


def _features(layers: Tensor) -> Tensor:
    """The token's own embedding makes a name easy to copy."""
    return layers[:, 1:] + layers[:, :1]
