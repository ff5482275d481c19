"""A policy with a memory: it answers from a query and a state, and writes the finished turn."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from afterword.chat.codec import Ids
from afterword.chat.messages import Chat
from afterword.chat.renderer import Exchange, Renderer
from afterword.chat.replies import open_thinking, without_empty_thinking
from afterword.methods.memory.hooks import Encoding, Reading, attached_layers
from afterword.methods.memory.networks import Memory
from afterword.model.policy import Policy
from afterword.sampling.interface import SampleRequest, SamplingParams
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
    """The trajectory of one turn, with the past that it read. Its `group` is its episode."""

    past: Past
    written: int  # how many of the past's writes it could read
    pooled: Tensor | None = None  # the mean slot of each bank that it read, for the critic


class MemoryPolicy:
    """A policy joined to a memory's readers and writers."""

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
        """Render a turn as text. A statement has no answer; `arguments` go to the chat template."""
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
        """Encode each turn's prompt and answer."""
        prompts = self.renderer.encode([exchange.prompt for exchange in exchanges])
        return list(zip(prompts, self.policy.codec.encode_after(exchanges), strict=True))

    @torch.no_grad()
    def answer(
        self, requests: Sequence[SampleRequest], sampling: SamplingParams, states: Tensor
    ) -> list[Trajectory]:
        """Sample an answer to each request, reading the state in the same row of `states`."""
        hook = Reading(self.memory, self.layers, states)
        return PolicySampler(self.policy).sample(requests, sampling, hook)

    def write(self, states: Tensor, rows: Sequence[int], turns: Sequence[Ids]) -> Tensor:
        """Return the states with a turn written to each of `rows`."""
        if not rows:
            return states
        self.encode(turns)
        places = torch.tensor(rows, device=states.device)
        features = [self._features[ids] for ids in turns]
        return states.index_copy(0, places, self.memory.write(states[places], features))

    def encode(self, turns: Iterable[Ids]) -> None:
        """Compute the writers' input features for each new turn, and cache them until `forget`."""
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
        trajectories, read = [Trajectory(prompt_ids=ids, response_ids=(0,)) for ids in turns], []
        for part in self.policy.micro_batches(trajectories):
            hook = Encoding(self.policy.network.get_input_embeddings(), self.layers)
            with self.policy.fixed_weights():
                self.policy.path.outputs([Row(turns[index], (0,)) for index in part], hook)
            read += [x[: len(turns[index])] for index, x in zip(part, hook.states, strict=True)]
        return read

    def forget(self) -> None:
        """Empty the cache of features, but for those from `keep`."""
        self._features = dict(self._kept)

    def keep(self, turns: Iterable[Ids]) -> None:
        """Cache these turns' features for the whole run, if they are few. The model must be frozen.

        A cache that filled as it went would round differently after a resume.
        """
        distinct, shape = dict.fromkeys(turns), self.memory.shape
        if sum(map(len, distinct)) * shape.banks * shape.model_width <= _MOST_KEPT:
            self.encode(distinct)
            self._kept = dict(self._features)

    def starts(self, pasts: Sequence[Past]) -> Tensor:
        """Return each episode's state before its own first turn."""
        empty = states = torch.stack([self.memory.reset(past.seed) for past in pasts])
        with torch.no_grad():
            for turn in range(max(past.carried for past in pasts)):
                live = [place for place, past in enumerate(pasts) if turn < past.carried]
                states = self.write(states, live, [pasts[place].writes[turn] for place in live])
        is_carried = torch.tensor([past.carried > 0 for past in pasts], device=empty.device)
        return torch.where(is_carried[:, None, None, None], states, empty)


def _features(layers: Tensor) -> Tensor:
    """Add each token's embedding to its layer outputs, which makes a name easy to copy."""
    return layers[:, 1:] + layers[:, :1]
